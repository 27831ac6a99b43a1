"""Corrupt 5% of a split's labels, and measure how many of the top suspects are corrupted labels.

    python -m scripts.plant_label_faults RUN [key=value ...]

If cleanlab is installed, its ObjectLab scores are measured on the same detections.
"""

import argparse
import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps
from frcnn.explain.suspects import find_suspects
from frcnn.inference.engine import detect_records
from frcnn.inference.trained import open_run
from frcnn.structures.instances import Instances
from frcnn.utils.progress import silent
from frcnn.utils.tables import table

SHARE = 0.05
OBJECTLAB = {"wrong_class": "swap", "missing": "overlooked", "loose": "badloc"}
Boxes = list[tuple[int, np.ndarray]]  # pairs of an image's index and a box


def plant(records: Sequence[Record], kind: str, num_classes: int, seed: int) -> tuple[list[Record], Boxes]:
    """Return the records with faults of one kind, and the boxes of the faulty labels.

    A faulty label gets a random other class, is removed, or has each side moved out by 10 to 40% of its size.
    """
    rng = np.random.default_rng(seed)
    every = [(image, i) for image, each in enumerate(records) for i in np.flatnonzero(each.objects.scored)]
    chosen = rng.permutation(np.array(every))[: round(SHARE * len(every))]
    changed, planted = [], []
    for image, record in enumerate(records):
        own, objects = chosen[chosen[:, 0] == image, 1], record.objects
        boxes, labels, kept = objects.boxes.copy(), objects.labels.copy(), np.ones(len(objects.boxes), bool)
        if kind == "wrong_class":
            labels[own] = (labels[own] + rng.integers(1, num_classes, len(own))) % num_classes
        elif kind == "loose":
            sides = np.tile(boxes[own, 2:] - boxes[own, :2], 2) * [-1, -1, 1, 1]
            moved = boxes[own] + sides * rng.uniform(0.1, 0.4, sides.shape)
            boxes[own] = moved.clip(0, [record.width, record.height] * 2)
        else:
            kept[own] = False
        changed.append(replace(record, objects=objects.replace(boxes=boxes, labels=labels)[kept]))
        planted += [(image, box) for box in boxes[own]]
    return changed, planted


def ours(
    records: Sequence[Record], results: Sequence[Instances], num_classes: int, kind: str | None
) -> Boxes:
    """Return frcnn's suspects of one kind, or of all kinds, with the most suspicious first."""
    index = {record.id: image for image, record in enumerate(records)}
    suspects = find_suspects(records, results, num_classes)
    return [(index[each.record.id], each.box) for each in suspects if kind in (None, each.kind)]


def objectlab(
    records: Sequence[Record], results: Sequence[Instances], num_classes: int, kind: str
) -> dict[str, Boxes]:
    """Return ObjectLab's rankings, with its default score threshold and with several lower ones."""
    rank = importlib.import_module("cleanlab.object_detection.rank")
    labels = [{"bboxes": each.objects.boxes, "labels": each.objects.labels} for each in records]
    rows = [
        [
            np.column_stack([result.boxes, result.scores])[result.labels == label]
            for label in range(num_classes)
        ]
        for result in results
    ]
    shared = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, rows)
    boxes = (
        [np.concatenate(each)[:, :4] for each in rows] if kind == "missing" else [e["bboxes"] for e in labels]
    )
    key, rankings = f"{'low' if kind == 'loose' else 'high'}_probability_threshold", {}
    for score in (None, 0.3, 0.35, 0.4, 0.45, 0.5):
        qualities = getattr(rank, f"compute_{OBJECTLAB[kind]}_box_scores")(
            auxiliary_inputs=shared, **{key: score}
        )
        scored = [
            (quality, image, box)
            for image, own in enumerate(boxes)
            for quality, box in zip(qualities[image], own, strict=True)
            if not np.isnan(quality)
        ]
        scored.sort(key=lambda row: row[0])
        rankings[f"ObjectLab, {score or 'default'}"] = [(image, box) for _, image, box in scored]
    return rankings


def precision(ranked: Boxes, planted: Boxes, kind: str) -> float:
    """Return the share of the N planted faults that are among the top N suspects."""
    least = 0.5 if kind == "missing" else 0.999
    top = ranked[: len(planted)]
    found = [
        any(image == at and overlaps(box[None], other[None]).item() >= least for at, other in top)
        for image, box in planted
    ]
    return sum(found) / len(planted)


def measure(records: Sequence[Record], results: Sequence[Instances], num_classes: int, seeds: range) -> str:
    figures: dict[str, list[list[float]]] = defaultdict(list)
    kinds = [kind for kind in OBJECTLAB if num_classes > 1 or kind != "wrong_class"]
    for kind in kinds:
        trials = defaultdict(list)
        for seed in seeds:
            changed, planted = plant(records, kind, num_classes, seed)
            rankings = {
                "frcnn, that kind": ours(changed, results, num_classes, kind),
                "frcnn, all kinds": ours(changed, results, num_classes, None),
            }
            if importlib.util.find_spec("cleanlab"):
                rankings |= objectlab(changed, results, num_classes, kind)
            for name, ranked in rankings.items():
                trials[name].append(precision(ranked, planted, kind))
        for name, values in trials.items():
            figures[name].append(values)
    rows = [[name, *(f"{np.mean(v):.2f} ± {np.std(v):.2f}" for v in row)] for name, row in figures.items()]
    return table([f"{len(planted)} planted", *kinds], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    _, engine, dataset = open_run(args.run, args.overrides, silent)
    images = dataset.splits["val"].records
    print(measure(images, detect_records(engine, images), engine.model.num_classes, range(5)))
