"""Trains RetinaNet and Faster R-CNN, each with IoU matching and with FreeAnchor, and prints one table.

The RetinaNets are retinanet.yaml and free_anchor.yaml, and the Faster R-CNNs have the head of bccd.yaml. All
four get the same overrides, and each fits its own anchors. Finished runs in --out are reused.
"""

import argparse
import json
import statistics
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.cli.terminal import open_terminal
from frcnn.config import Config, load_config, with_settings
from frcnn.data.dataset import load_for_training
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.data.records import Record
from frcnn.training.loop import train
from frcnn.training.trainer import TOTAL, Trainer
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import choose_runtime
from frcnn.utils.tables import table
from frcnn.weights.file import load_model, read_weights
from frcnn.weights.run_folder import RunFolder

TIMED_STEPS = 8


def variants(overrides: list[str]) -> dict[str, Config]:
    recipes: dict[str, dict[str, Any]] = {
        "retinanet": {"base": "retinanet"},
        "rpn": {"base": "bccd", "data.train": None, "data.val": None, "anchors": "auto"},
    }
    return {
        f"{name}-{matching}": load_config(recipe, [*overrides, f"anchor_target.matching={matching}"])
        for (name, recipe), matching in product(recipes.items(), ("iou", "free_anchor"))
    }


def proposal_recall(run: RunFolder) -> float:
    """Return the share of the objects that are left in the funnel just before classification."""
    events = EventAccumulator(str(run.path)).Reload()
    funnel = sorted(tag for tag in events.Tags()["scalars"] if tag.startswith("funnel/"))
    first_with_classes = next(i for i, tag in enumerate(funnel) if tag.endswith("_class"))
    return events.Scalars(funnel[first_with_classes - 1])[-1].value


def step_seconds(runs: list[RunFolder], records: list[Record]) -> list[float]:
    """Return each model's time per step. They take turns, so that a drift in speed affects all alike."""
    trainers = []
    for run in runs:
        info, tensors = read_weights(run.weights)
        config = with_settings(info.config, {"train.lr": 1e-9, "train.accumulate": 1})
        model = load_model(tensors, config, len(info.classes)).train()
        trainers.append(Trainer(model, config, choose_runtime(config), TIMED_STEPS + 1))
    times: list[list[float]] = [[] for _ in runs]
    for spec in training_batches(records, config, range(TIMED_STEPS + 1)):
        batch = make_batch(spec, with_difficult=False).to(trainers[0].runtime.device)
        for trainer, own in zip(trainers, times, strict=True):
            start = time.perf_counter()
            trainer.step([batch])[TOTAL].item()
            own.append(time.perf_counter() - start)
    return [statistics.mean(own[1:]) for own in times]


def compare(overrides: list[str], seeds: list[int], out: Path, progress: Progress) -> str:
    configs = variants(overrides)
    records = load_for_training(configs["rpn-iou"]).splits["train"].records
    runs: dict[str, list[RunFolder]] = {name: [] for name in configs}
    for seed, (name, config) in product(seeds, configs.items()):
        config = with_settings(config, {"seed": seed})
        runs[name].append(train(config, out / f"{name}-{seed}", progress=progress, resume=True))

    rows = []
    seconds = step_seconds([own[0] for own in runs.values()], records)
    for (name, own), step in zip(runs.items(), seconds, strict=True):
        metrics = [json.loads(run.metrics.read_bytes()) for run in own]
        columns = [[m["ap"] for m in metrics], [m["ap50"] for m in metrics], list(map(proposal_recall, own))]
        rows.append([name, *(", ".join(f"{value:.3f}" for value in column) for column in columns), step])
    return table([f"seeds {seeds}", "AP", "AP50", "proposal recall", "s a step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", metavar="key=value", help="data.root=PATH, and the budget")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs")
    args = parser.parse_intermixed_args()
    try:
        with open_terminal() as terminal:
            text = compare(args.overrides, args.seeds, args.out, terminal)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(text)


if __name__ == "__main__":
    main()
