"""The counts and problems that `frcnn check` reports for a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.data.problems import Problem, brief_summary, counted, full_list
from frcnn.data.records import Dataset, Split
from frcnn.data.splits.leaks import look_alike_note
from frcnn.utils.tables import table

MAX_CLASSES_SHOWN = 10


def audit(dataset: Dataset) -> dict[str, Any]:
    """Return the dataset's counts and problems, in the form that `frcnn check --json` writes."""
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "held_out": dataset.held_out,
        "splits": {use: _counts(split, dataset.classes) for use, split in dataset.splits.items()},
        "shared_images": [{"train": train, "val": val} for train, val in dataset.copies],
        "hint": dataset.hint,
        "problems": [problem._asdict() for problem in dataset.problems],
    }


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    objects = [record.objects for record in split.records]
    labels = np.concatenate([np.zeros(0, int), *(each.labels[each.usable] for each in objects)])
    return {
        "source": split.name,
        "images": len(objects),
        "left_out": split.left_out,
        "similar_to_training": len(split.similar_ids or ()),
        "boxes": len(labels),
        "labelled": sum(len(each.labels) for each in objects),
        "with_shape": sum(
            sum(map(bool, each.shapes[each.usable])) for each in objects if each.shapes is not None
        ),
        "background_images": sum(not each.usable.any() for each in objects),
        "difficult": sum(int((each.difficult & each.usable).sum()) for each in objects),
        "crowd": sum(int((each.crowd & each.usable).sum()) for each in objects),
        "most_in_an_image": max((int(each.usable.sum()) for each in objects), default=0),
        "per_class": dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True)),
    }


def brief_audit(report: dict[str, Any], roots: Sequence[Path] = ()) -> str:
    """Return about ten lines with what the user must know of `report`, which `audit` made.

    Paths inside `roots`, the dataset's folders, are shortened.
    """
    splits = report["splits"]
    rows = [
        [_split_title(use, report), counts["images"], counts["boxes"], counts["background_images"]]
        for use, counts in splits.items()
    ]
    totals = {
        name: sum(counts["per_class"][name] for counts in splits.values()) for name in report["classes"]
    }
    classes = [f"{name} {total}" for name, total in totals.items()]
    if len(classes) > MAX_CLASSES_SHOWN:
        classes[MAX_CLASSES_SHOWN:] = [f"and {counted(len(classes) - MAX_CLASSES_SHOWN, 'more class')}"]
    problems = [Problem(**problem) for problem in report["problems"]]
    lines = [_heading(report), table(["split", "images", "boxes", "background images"], rows)]
    if classes:
        lines.append(f"Boxes by class: {', '.join(classes)}")
    if report["hint"]:
        lines.append(report["hint"])
    if (val := splits.get("val")) and val["similar_to_training"]:
        lines.append(look_alike_note(val["similar_to_training"], val["images"]))
    if summary := brief_summary(problems, roots):
        lines += ["Problems:", summary]
    else:
        lines.append("No problems that need your attention." if problems else "No problems.")
    return "\n".join(lines)


def full_audit(report: dict[str, Any]) -> str:
    """Return every count and every kind of problem in `report`, which `audit` made."""
    splits = report["splits"]
    keys = ["images", "labelled", "boxes", "background_images", "difficult", "crowd", "most_in_an_image"]
    by_split = [[_split_title(use, report), *(counts[key] for key in keys)] for use, counts in splits.items()]
    by_class = [
        [name, *(counts["per_class"][name] for counts in splits.values())] for name in report["classes"]
    ]
    problems = [Problem(**problem) for problem in report["problems"]]
    paragraphs = [
        _heading(report),
        table(["split", *(key.replace("_", " ") for key in keys)], by_split),
        table(["class", *splits], by_class),
        f"Problems:\n{full_list(problems)}" if problems else "No problems.",
    ]
    return "\n\n".join(paragraphs)


def _heading(report: dict[str, Any]) -> str:
    return f"{report['format'].upper()} data with {counted(len(report['classes']), 'class')}"


def _split_title(use: str, report: dict[str, Any]) -> str:
    """Return the split's use, followed by where its images come from if that has another name."""
    source = report["splits"][use]["source"]
    if use == "val" and report["held_out"]:
        return "val (held out of train)"
    return use if source == use else f"{use} ({source})"
