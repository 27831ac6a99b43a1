"""Measure the AP and the latency of a run in PyTorch, of its exports in each runtime, and of other detectors.

Each contender runs on one thread and is measured in CPU time. The contenders take turns on each image, so a
change in the machine's speed affects all of them equally. docs/export.md has the figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from frcnn.config import Config
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.transforms import input_size
from frcnn.evaluation.coco import task_scores
from frcnn.export.images import seeded_sample
from frcnn.inference.engine import AnyEngine, detect_image, detection_limit
from frcnn.inference.opening import open_model, open_weights
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.inference.trained import with_data
from frcnn.structures.instances import Instances
from frcnn.utils.progress import silent
from frcnn.utils.tables import table

WORKER = Path(__file__).resolve().parent / "contenders" / "latency.py"
# A contender returns its CPU seconds for an image, and its detections if it is trained.
Contender = Callable[[np.ndarray], tuple[float, Instances | None]]


def in_this_process(engine: AnyEngine) -> Contender:
    def detect(pixels: np.ndarray) -> tuple[float, Instances]:
        start = time.process_time()
        found = detect_image(engine, pixels)
        return time.process_time() - start, found

    return detect


def in_own_process(
    python: str, kind: str, arguments: list[Any], checkout: Path | None, config: Config, stack: ExitStack
) -> Contender:
    """Start scripts/contenders/latency.py in the interpreter `python`, with frcnn from `checkout`."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    own = {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": folder, "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [python, WORKER, kind, json.dumps(arguments)],
        env=os.environ | own | {"PYTHONPATH": str(checkout or folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)

    def detect(pixels: np.ndarray) -> tuple[float, Instances | None]:
        assert process.stdin and process.stdout
        np.save(file := Path(folder, "image.npy"), pixels)
        size = input_size(len(pixels), pixels.shape[1], config.input)
        print(json.dumps([str(file), size]), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            sys.exit(f"The contender '{kind}' failed. Its error is above.")
        seconds, found = json.loads(answer)
        if not found:
            return seconds, None
        boxes, labels = np.reshape(found["boxes"], (-1, 4)), np.array(found["labels"], int)
        return seconds, Instances(boxes=boxes, labels=labels, scores=np.array(found["scores"]))

    return detect


def measure(args: argparse.Namespace, stack: ExitStack) -> str:
    """Return the table of all contenders."""
    opened = open_weights(args.run, ["device=cpu", *args.set])
    config, classes = opened.engine.config, len(opened.info.classes)
    dataset = with_data(opened, None, silent).dataset
    torch.set_num_threads(1)  # the runtimes follow this setting
    contenders = {"PyTorch": in_this_process(opened.engine)}
    if args.released:
        arguments = [str(opened.weights), classes, config.model_dump(mode="json")]
        contenders["PyTorch, version 0.2"] = in_own_process(
            sys.executable, "released", arguments, args.released.resolve(), config, stack
        )
    for file in args.exports:
        for runtime in usable_runtimes("auto"):
            engine = open_model(file, [f"runtime={runtime}"]).engine
            contenders[f"{file.name}, {RUNTIMES[runtime]}"] = in_this_process(engine)
    for name in ("yolo11n", "yolo11s") if args.ultralytics else ():
        contenders[name] = in_own_process(args.ultralytics, "yolo", [name, classes], None, config, stack)

    records = seeded_sample(dataset.splits["val"].records, args.images)
    images = map(record_pixels, [records[0], *records])  # the first turn only warms the contenders up
    turns = [{name: detect(pixels) for name, detect in contenders.items()} for pixels in images][1:]
    rows, means = [], {name: statistics.mean(turn[name][0] for turn in turns) for name in contenders}
    for name, seconds in means.items():
        results = [found for turn in turns if (found := turn[name][1]) is not None]
        limit = detection_limit(records, config)
        ap = task_scores(records, results, len(dataset.classes), limit).overall["ap"] if results else None
        rows.append([name, ap, round(1000 * seconds), f"{means['PyTorch'] / seconds:.2f}×"])
    method = f"Means of {len(records)} images, on one {torch.backends.cpu.get_cpu_capability()} thread."
    return f"{table(['', 'AP', 'CPU ms per image', 'speed'], rows)}\n{method}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("exports", type=Path, nargs="*", metavar="FILE.onnx")
    parser.add_argument("--images", type=int, default=200, help="the largest number of images to score")
    parser.add_argument(
        "--set", action="append", default=[], metavar="key=value", help="a setting for the run"
    )
    parser.add_argument("--released", type=Path, metavar="CHECKOUT", help="a checkout of version 0.2")
    parser.add_argument("--ultralytics", metavar="PYTHON", help="an interpreter that has Ultralytics")
    args = parser.parse_args()
    with ExitStack() as stack:
        print(measure(args, stack))


if __name__ == "__main__":
    main()
