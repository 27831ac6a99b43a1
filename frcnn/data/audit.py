"""The figures that `check` reports of a dataset."""

from typing import Any

import numpy as np

from frcnn.data.leaks import shared_images
from frcnn.data.records import Dataset, Split


def audit(dataset: Dataset) -> dict[str, Any]:
    """In the form of `check --json`."""
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "held_out": dataset.held_out,
        "splits": {use: _counts(split, dataset.classes) for use, split in dataset.splits.items()},
        "shared_images": [{"train": train, "val": val} for train, val in shared_images(dataset.problems)],
        "problems": [problem._asdict() for problem in dataset.problems],
    }


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    objects = [record.objects for record in split.records]
    labels = np.concatenate([np.zeros(0, int), *(each.labels[each.usable] for each in objects)])
    return {
        "source": split.name,
        "images": len(objects),
        "left_out": split.left_out,
        "boxes": len(labels),
        "labelled": sum(len(each.labels) for each in objects),
        "background_images": sum(not each.usable.any() for each in objects),
        "difficult": sum(int((each.difficult & each.usable).sum()) for each in objects),
        "crowd": sum(int((each.crowd & each.usable).sum()) for each in objects),
        "most_in_an_image": max((int(each.usable.sum()) for each in objects), default=0),
        "per_class": dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True)),
    }
