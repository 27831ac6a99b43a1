"""The names and the meanings of the funnel's steps and of the kinds of error, as the user reads them."""

from collections.abc import Iterable
from typing import NamedTuple

from frcnn.config import Config
from frcnn.config.fields import Task

SHAPE_NOUNS: dict[Task, str] = {"boxes": "box", "masks": "mask", "rotated": "rotated box"}


class FunnelStep(NamedTuple):
    """One of the places where inference can lose an object. The page calls it a stage."""

    title: str
    reason: str  # a short sentence for the caption of a missed object
    meaning: str  # the full explanation
    key: str | None  # the setting that matters most here
    is_filter: bool = True  # whether that setting acts at inference, rather than through more training


class ErrorKind(NamedTuple):
    title: str
    meaning: str


STEPS = {
    "anchors": FunnelStep(
        "Anchors",
        "No anchor covers it.",
        "No anchor covers the object, even after the network has moved the anchors.",
        "anchors",
        is_filter=False,
    ),
    "pre_nms_top_k": FunnelStep(
        "Top anchors",
        "Its anchors scored too low.",
        "An anchor covers the object, but is not among the best-scoring anchors of its pyramid level.",
        "proposal.pre_nms_test",
    ),
    "min_size": FunnelStep(
        "Minimum size",
        "Its proposals were too small.",
        "The proposals on the object were removed for being too small.",
        "proposal.min_size",
    ),
    "min_objectness": FunnelStep(
        "Minimum objectness",
        "Its proposals scored too low.",
        "The proposals on the object were removed because their objectness is too low.",
        "proposal.min_objectness",
    ),
    "nms": FunnelStep(
        "Proposal NMS",
        "Its proposals were suppressed by NMS.",
        "The proposals on the object were suppressed by higher-scoring proposals that do not cover it.",
        "proposal.nms_iou",
    ),
    "post_nms_top_k": FunnelStep(
        "Proposal limit",
        "It scored too low to fit the proposal limit.",
        "The proposals on the object did not fit within the limit on the number of proposals.",
        "proposal.post_nms_test",
    ),
    "cascade_min_score": FunnelStep(
        "First pass of the head",
        "It scored too low in the head's first pass.",
        "The proposals on the object scored too low in the head's first pass to get a second pass.",
        "roi_head.cascade_min_score",
    ),
    "class": FunnelStep(
        "Classification",
        "The model gave it another class.",
        "A box covers the object, but the model gives that box another class.",
        "train.epochs",
        is_filter=False,
    ),
    "box": FunnelStep(
        "Box regression",
        "The predicted box is inaccurate.",
        "A proposal or an anchor covers the object, but the box that the model predicts from it does not.",
        "input.short_side",
        is_filter=False,
    ),
    "score": FunnelStep(
        "Minimum score",
        "Its score is under the minimum for any detection.",
        "A box of the right class covers the object, but scores too low to become a detection at all.",
        "detection.score_threshold",
    ),
    "final_nms": FunnelStep(
        "Final NMS",
        "Its detection was suppressed by NMS.",
        "The object's detection was suppressed by a neighbour's detection, or by a less accurate box.",
        "detection.nms_iou",
    ),
    "max_detections": FunnelStep(
        "Detection limit",
        "It scored too low to fit the detection limit.",
        "The object's detection did not fit within the limit on the number of detections.",
        "detection.max_detections",
    ),
    "neighbour": FunnelStep(
        "Shared detection",
        "Its detection went to another object or tile.",
        "A detection covers the object, but counts for another object or was removed when tiles were merged.",
        "detection.nms_iou",
    ),
    "threshold": FunnelStep(
        "Score threshold",
        "Its score is under the threshold.",
        "The object has a detection of the right class, but that detection scores under the threshold.",
        "detection.class_thresholds",
    ),
    "mask": FunnelStep(
        "Mask",
        "The box is good, but the mask is poor.",
        "The detection's box covers the object, but its mask has an IoU under 0.5 with the labelled mask.",
        "input.short_side",
        is_filter=False,
    ),
    "rotated_box": FunnelStep(
        "Rotated box",
        "The upright box is good, but the rotated box is poor.",
        "The upright box covers the object, but the rotated box has an IoU under 0.5 with the label.",
        "train.epochs",
        is_filter=False,
    ),
}


def describe_steps(names: Iterable[str], config: Config) -> dict[str, FunnelStep]:
    """Return the description of each step, with the key that this run uses. Custom parts may add steps."""
    renamed: dict[str | None, str] = {"input.short_side": "input.tile_zoom"} if config.input.tile else {}
    renamed |= {"train.epochs": "train.steps"} if config.train.steps else {}
    described = {}
    for name in names:
        removed = f"The filter {name} removed the boxes on the object."
        step = STEPS.get(name) or FunnelStep(name, removed, removed, None, is_filter=False)
        described[name] = step._replace(key=renamed.get(step.key, step.key))
    return described


def describe_errors(task: Task) -> dict[str, ErrorKind]:
    """Return the description of each kind of error, by its name in the JSON."""
    shape = SHAPE_NOUNS[task]
    return {
        "duplicate": ErrorKind("duplicate", "A second detection of an object that was already found."),
        "wrong_class": ErrorKind("wrong class", "A detection that fits an object but has the wrong class."),
        "loose_box": ErrorKind(
            f"inaccurate {shape}", "A detection near an object of its class, but with an IoU under 0.5."
        ),
        "wrong_class_and_box": ErrorKind(
            f"wrong class and {shape}", "A detection near an object of another class, with an IoU under 0.5."
        ),
        "background": ErrorKind("background", "A detection where no object is labelled."),
        "missed": ErrorKind(
            "no detection at any score",
            f"An object that has no detection, not even one with an inaccurate {shape} or the wrong class.",
        ),
    }


def describe_suspects(task: Task) -> dict[str, str]:
    """Return the title of each kind of suspect label, by its name in the JSON."""
    return {
        "wrong_class": "The class may be wrong",
        "missing": "This object may need a label",
        "loose": f"The {SHAPE_NOUNS[task]} may be inaccurate",
    }
