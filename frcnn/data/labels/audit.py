"""The figures that `check` reports of a dataset."""

from typing import Any

import numpy as np

from frcnn.data.problems import Problem, summarise
from frcnn.data.records import Dataset, Split
from frcnn.data.splits.leaks import shared_images
from frcnn.utils.tables import table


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


def audit_text(report: dict[str, Any], holdout: float) -> str:
    """`report` is in the form of `check --json`."""
    splits, classes = report["splits"], report["classes"]
    keys = ["source", "images", "labelled", "boxes", "background_images", "difficult", "crowd"]
    keys += ["most_in_an_image"]
    by_split = [[use, *(counts[key] for key in keys)] for use, counts in splits.items()]
    by_class = [[name, *(counts["per_class"][name] for counts in splits.values())] for name in classes]
    problems = [Problem(**problem) for problem in report["problems"]]
    paragraphs = [
        f"{report['format'].upper()} data with {len(classes)} classes",
        table(["split", *(key.replace("_", " ") for key in keys)], by_split),
        table(["class", *splits], by_class),
        f"A seeded {holdout:.0%} of the training split is held out to validate on." * report["held_out"],
        f"Problems:\n{summarise(problems, examples=50)}" if problems else "No problems.",
    ]
    return "\n\n".join(filter(None, paragraphs))
