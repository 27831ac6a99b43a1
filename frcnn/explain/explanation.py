"""Describing a split's errors and where its objects were lost, in the form of `explain --json`."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import Config
from frcnn.data.records import Record, Split
from frcnn.evaluation.metrics import score
from frcnn.explain.error_costs import error_costs
from frcnn.explain.errors import FALSE_KINDS, Judged, class_thresholds, errors_at, overall_threshold
from frcnn.explain.funnel import Funnel
from frcnn.explain.groups import standard_groups
from frcnn.inference.engine import detection_limit
from frcnn.structures.instances import Instances


class FunnelStep(NamedTuple):
    """How the report describes one of the places where inference can lose an object."""

    title: str
    meaning: str  # what happened to an object that was lost here
    key: str  # the setting that controls this step
    advice: str


STEPS = {
    "anchors": FunnelStep(
        "Anchors",
        "No anchor covers the object, even after the network has moved the anchors.",
        "anchors",
        "Train again with anchors=auto. If the anchors were already fitted, raise input.short_side.",
    ),
    "pre_nms_top_k": FunnelStep(
        "Pre-NMS top-k",
        "An anchor covers the object, but scores too low to be kept on its pyramid level.",
        "proposal.pre_nms_test",
        "Raise this limit. If it is already far above the number of objects in an image, train for longer.",
    ),
    "min_size": FunnelStep(
        "Minimum size",
        "The proposals on the object were removed for being too small.",
        "proposal.min_size",
        "Lower this minimum size.",
    ),
    "nms": FunnelStep(
        "Proposal NMS",
        "The proposals on the object were suppressed by higher-scoring proposals that do not cover it.",
        "proposal.nms_iou",
        "Raise this IoU threshold.",
    ),
    "post_nms_top_k": FunnelStep(
        "Post-NMS top-k",
        "The proposals on the object did not fit within the limit on the number of proposals.",
        "proposal.post_nms_test",
        "Raise this limit.",
    ),
    "class": FunnelStep(
        "Class",
        "The object was detected, but with the wrong class.",
        "train.epochs",
        "Train for longer, and check the labels of the classes that are confused with each other.",
    ),
    "box": FunnelStep(
        "Box",
        "A proposal or an anchor covers the object, but the final box does not.",
        "input.short_side",
        "Train at a larger size or for longer, and check that the boxes are labelled consistently.",
    ),
    "score": FunnelStep(
        "Score",
        "A box of the right class covers the object, but its score is too low.",
        "detection.score_threshold",
        "Lower this threshold. If it is already low, train for longer.",
    ),
    "final_nms": FunnelStep(
        "Final NMS",
        "The object's detection was suppressed by a neighbour's detection, or by a less accurate box.",
        "detection.nms_iou",
        "Raise this IoU threshold.",
    ),
    "max_detections": FunnelStep(
        "Detection limit",
        "The object's detection did not fit within the limit on the number of detections.",
        "detection.max_detections",
        "Raise this limit.",
    ),
    "neighbour": FunnelStep(
        "Matching",
        "A detection covers the object, but was matched to another object or removed when tiles were merged.",
        "detection.nms_iou",
        "Raise this IoU threshold, and check for objects that are labelled twice.",
    ),
}


def explain(
    split: Split,
    results: Sequence[Instances],
    judged: Judged,
    funnel: Funnel,
    classes: Sequence[str],
    config: Config,
) -> dict[str, Any]:
    """Return the parts of `explain --json` that need no further pass of the network."""
    threshold = overall_threshold(judged)
    least = threshold.score if threshold else 0
    counts, confusion = errors_at(judged, len(classes), least)
    by_class = dict(zip(classes, class_thresholds(judged, len(classes)), strict=True))
    overall = _counts(funnel, np.arange(len(funnel.passed)))
    groups = standard_groups(funnel.shapes, funnel.labels, classes)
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
        "error_costs": error_costs(judged, len(classes)),
        "false_positive_counts": counts,
        "false_positives": _false_positives(split.records, judged, classes, least),
        "classes": list(classes),
        "confusion": confusion.tolist(),
        "metrics": score(split, results, classes, detection_limit(split.records, config)),
        "missed": [
            {
                "image": split.records[image].id,
                "file": split.records[image].path or str(split.records[image].id),
                "class": classes[label],
                "box": split.records[image].objects.boxes[index].tolist(),
                "lost_at": funnel.steps[passed],
            }
            for passed, image, index, label in zip(
                funnel.passed, funnel.image, funnel.position, funnel.labels, strict=True
            )
            if passed < len(funnel.steps)
        ],
    }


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
    step = STEPS[name]
    key = "train.steps" if step.key == "train.epochs" and config.train.steps else step.key
    advice = step.advice
    if config.input.tile:
        key, advice = (text.replace("input.short_side", "input.tile_zoom") for text in (key, advice))
    value = None if key == "anchors" else attrgetter(key)(config)
    return {"step": name, "objects": lost[name], "key": key, "value": value, "advice": advice}
