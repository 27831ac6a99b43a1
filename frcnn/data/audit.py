"""The figures that `check` reports of a dataset."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.data.problems import Problem
from frcnn.data.records import Dataset, Record, Split


def audit(dataset: Dataset) -> dict[str, Any]:
    """In the form of `check --json`."""
    shared = shared_images(dataset)
    action = "Kept, so the validation score will be too high. Remove one of the two."
    copies = [
        Problem(val, f"is a copy of the training image {train}", action)
        for train, val in shared
        if train != val
    ]
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "held_out": dataset.held_out,
        "splits": {use: _counts(split, dataset.classes) for use, split in dataset.splits.items()},
        "shared_images": [{"train": train, "val": val} for train, val in shared],
        "problems": [problem._asdict() for problem in dataset.problems + copies],
    }


def shared_images(dataset: Dataset) -> list[tuple[str, str]]:
    """Pairs of a training and a validation image with the same bytes. Only files of equal size are read."""
    if "val" not in dataset.splits:
        return []
    train, val = (_by_size(dataset.splits[use].records) for use in ("train", "val"))
    pairs = []
    for size in train.keys() & val.keys():
        originals = {_digest(path): path for path in train[size]}
        pairs += [(originals[digest], path) for path in val[size] if (digest := _digest(path)) in originals]
    return sorted(pairs)


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    objects = [record.objects for record in split.records]
    labels = np.concatenate([np.zeros(0, int), *(each.labels[each.usable] for each in objects)])
    return {
        "source": split.name,
        "images": len(objects),
        "boxes": len(labels),
        "labelled": sum(len(each.labels) for each in objects),
        "background_images": sum(not each.usable.any() for each in objects),
        "difficult": sum(int((each.difficult & each.usable).sum()) for each in objects),
        "crowd": sum(int((each.crowd & each.usable).sum()) for each in objects),
        "most_in_an_image": max((int(each.usable.sum()) for each in objects), default=0),
        "per_class": dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True)),
    }


def _by_size(records: list[Record]) -> dict[tuple[int, int, int], list[str]]:
    paths = defaultdict(list)
    for record in records:
        if record.path:
            paths[Path(record.path).stat().st_size, record.height, record.width].append(record.path)
    return paths


def _digest(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
