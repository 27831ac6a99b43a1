"""Describing a split's errors and where its objects were lost, in the form of `explain --json`."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from frcnn.config import Config
from frcnn.data.records import Record, Split
from frcnn.evaluation.metrics import score
from frcnn.evaluation.rare_classes import rare_classes, scores_without_rare
from frcnn.evaluation.thresholds import Threshold, class_thresholds
from frcnn.explain.error_costs import error_costs
from frcnn.explain.errors import FALSE_KINDS, Judged, errors_at
from frcnn.explain.funnel import Funnel
from frcnn.explain.groups import standard_groups
from frcnn.explain.wording import describe_steps
from frcnn.inference.engine import detection_limit
from frcnn.structures.instances import Instances


def explain(
    split: Split,
    results: Sequence[Instances],
    judged: Judged,
    threshold: Threshold | None,
    funnel: Funnel,
    classes: Sequence[str],
    config: Config,
) -> dict[str, Any]:
    """Return the parts of `explain --json` that need no further pass of the network.

    Every count is made at the `threshold`, and the `funnel` must be at that threshold too.
    """
    least = threshold.score if threshold else 0
    counts, confusion = errors_at(judged, len(classes), least)
    by_class = dict(zip(classes, class_thresholds(judged.outcomes(len(classes))), strict=True))
    overall = _counts(funnel, np.arange(len(funnel.passed)))
    groups = standard_groups(funnel.shapes, funnel.labels, classes)
    metrics = score(split, results, classes, detection_limit(split.records, config))
    return {
        **overall,
        "largest_loss": _largest_loss(overall["lost"], config),
        **{
            f"by_{key}": {name: _counts(funnel, members) for name, members in group.items()}
            for key, group in groups.items()
        },
        "best_threshold": threshold and threshold._asdict(),
        "thresholds": {name: each.score for name, each in by_class.items()},
        "at_thresholds": {name: each._asdict() for name, each in by_class.items()},
        "error_costs": error_costs(judged, classes),
        "false_positive_counts": counts,
        "false_positives": _false_positives(split.records, judged, classes, least),
        "classes": list(classes),
        "confusion": confusion.tolist(),
        "metrics": metrics,
        "rare_classes": rare_classes(metrics),
        "without_rare_classes": scores_without_rare(metrics),
        "missed": [
            {
                "image": split.records[image].id,
                **object_row(split.records[image], position, classes),
                "lost_at": funnel.steps[passed],
            }
            for passed, image, position in zip(funnel.passed, funnel.image, funnel.position, strict=True)
            if passed < len(funnel.steps)
        ],
    }


def object_row(record: Record, position: int, classes: Sequence[str]) -> dict[str, Any]:
    """Return the keys that identify a labelled object in `explain --json`."""
    box, label = record.objects.boxes[position], record.objects.labels[position]
    return {"file": record.path or str(record.id), "class": classes[label], "box": box.tolist()}


def _false_positives(
    records: Sequence[Record], judged: Judged, classes: Sequence[str], least: float
) -> list[dict[str, Any]]:
    boxes, scores, labels = judged.found.boxes, judged.found.scores, judged.found.labels
    false = np.flatnonzero((judged.kinds < len(FALSE_KINDS)) & (scores >= least))
    return [
        {
            "file": records[judged.image[i]].path or str(records[judged.image[i]].id),
            "box": boxes[i].tolist(),
            "class": classes[labels[i]],
            "score": float(scores[i]),
            "kind": FALSE_KINDS[judged.kinds[i]],
        }
        for i in false[np.argsort(-scores[false], kind="stable")]
    ]


def _counts(funnel: Funnel, members: np.ndarray) -> dict[str, Any]:
    *lost, found = np.bincount(funnel.passed[members], minlength=len(funnel.steps) + 1).tolist()
    return {
        "objects": len(members),
        "found": found,
        "lost": dict(zip(funnel.steps, lost, strict=True)),
        "funnel": funnel.remaining(members),
    }


def _largest_loss(lost: dict[str, int], config: Config) -> dict[str, Any] | None:
    """Describe the funnel step that lost the most objects, or return None if no object was lost."""
    name = max(lost, key=lambda step: lost[step])
    if not lost[name]:
        return None
    key = describe_steps([name], config)[name].key
    value = attrgetter(key)(config) if key and "." in key else None
    return {"step": name, "objects": lost[name], "key": key, "value": value}
