"""Measure the AP and the latency of a run in PyTorch, and of its exports in each runtime."""

import argparse
from pathlib import Path

from frcnn.export.images import seeded_sample
from frcnn.export.measuring import measure_in_turns, precision_table
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import open_model
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.inference.trained import open_run
from frcnn.utils.progress import silent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("exports", type=Path, nargs="+", metavar="FILE.onnx")
    parser.add_argument("--images", type=int, default=200, help="the largest number of images to score")
    args = parser.parse_args()
    trained = open_run(args.run, ["device=cpu"], silent)
    dataset = trained.dataset
    engines: dict[str, AnyEngine] = {"PyTorch": trained.engine}
    for file in args.exports:
        for runtime in usable_runtimes("auto"):
            engines[f"{file.name}, {RUNTIMES[runtime]}"] = open_model(file, [f"runtime={runtime}"]).engine
    records = seeded_sample(dataset.splits["val"].records, args.images)
    measured = measure_in_turns(engines, records, len(dataset.classes), silent)
    print(precision_table(measured, f"{len(records)} images"))


if __name__ == "__main__":
    main()
