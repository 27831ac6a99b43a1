"""Finding the classes that have too few objects for their scores to mean much."""

from collections.abc import Mapping
from typing import Any

from frcnn.data.problems import counted
from frcnn.evaluation.metrics import ap_name, leading
from frcnn.evaluation.thresholds import MIN_OBJECTS

LISTED_CLASSES = 5


def rare_classes(metrics: Mapping[str, Any]) -> list[str]:
    """Return the names of the classes that have scored objects, but fewer than `MIN_OBJECTS`."""
    return [name for name, row in metrics["per_class"].items() if 0 < row["objects"] < MIN_OBJECTS]


def scores_without_rare(metrics: Mapping[str, Any]) -> dict[str, float] | None:
    """Return the task's own `ap` and `ap50` over the classes that are not rare, or None if all are."""
    rows = leading(metrics)["per_class"].values()
    common = [row for row in rows if row["objects"] >= MIN_OBJECTS and row["ap"] is not None]
    return {key: sum(row[key] for row in common) / len(common) for key in ("ap", "ap50")} if common else None


def rare_class_note(metrics: Mapping[str, Any], score_format: str = ".3f") -> str:
    """Return sentences that list the rare classes and give the scores without them, or "" if none is rare."""
    if not (rare := rare_classes(metrics)):
        return ""
    if not (scores := scores_without_rare(metrics)):
        return f"Every class has fewer than {MIN_OBJECTS} objects here, which is too few to score reliably."
    counts = [f"{name} ({counted(metrics['per_class'][name]['objects'], 'object')})" for name in rare]
    more = len(rare) - LISTED_CLASSES
    listed = ", ".join(counts[:LISTED_CLASSES]) + (f" and {more} more" if more > 0 else "")
    has, them = ("has", "this class") if len(rare) == 1 else ("have", "these classes")
    name, ap, ap50 = ap_name(metrics), *(format(scores[key], score_format) for key in ("ap", "ap50"))
    return (
        f"{counted(len(rare), 'class')} {has} too few objects to score reliably: {listed}. "
        f"Without {them}, {name} is {ap} and {name}50 is {ap50}."
    )
