"""The config sections of the stages, which hold the thresholds and counts of every box filter."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from frcnn.config.fields import (
    BoxWeights,
    Count,
    Fraction,
    NonNegative,
    OpenFraction,
    Positive,
    Section,
    Whole,
)


class Proposal(Section):
    """The proposal layer, which turns the RPN's predictions into the proposals for the RoI head."""

    from_padding: bool = False
    """Also make proposals from the anchors that lie over a batch's padding, as torchvision does."""
    pre_nms_train: Count = 2000
    """The number of best-scoring anchors that each pyramid level keeps before NMS, in training."""
    pre_nms_test: Count = 1000
    """The number of best-scoring anchors that each pyramid level keeps before NMS, at inference. RetinaNet
    uses only this key of the section."""
    min_size: NonNegative = 0.001
    """A box is kept only if both of its sides are longer than this many pixels after clipping."""
    min_objectness: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """At inference, a box is kept only if its objectness is above this value, or among the image's 300
    highest. An image with few objects then [takes less time](performance.md#inference)."""
    nms_iou: Fraction = 0.7
    """NMS removes a box whose IoU with a better box on the same pyramid level is above this value."""
    post_nms_train: Count = 2000
    """The number of proposals kept for each image, in training."""
    post_nms_test: Count = 1000
    """The number of proposals kept for each image, at inference."""


class AnchorTarget(Section):
    """The anchor target layer, which chooses the anchors that the RPN learns from.

    RetinaNet does not sample anchors, and treats `matching: nearest` as `iou`. `nearest` matching does not
    use the IoU thresholds. FreeAnchor uses only `border` and `ignore_overlap`.
    """

    matching: Literal["iou", "nearest", "free_anchor"] = "iou"
    """How anchors are matched to objects: `iou` by the IoU thresholds, `nearest` by [distance](recipe.md),
    and `free_anchor` by a matching that the detector [learns](free_anchor.md)."""
    nearest: Count = 9
    """The number of positive anchors that each object gets with `matching: nearest`."""
    samples: Count = 256
    """The number of anchors sampled from each image."""
    positive_fraction: Fraction = 0.5
    """The largest share of the sampled anchors that may be positive."""
    positive_iou: Fraction = 0.7
    """An anchor is positive when its IoU with an object is at least this value."""
    negative_iou: Fraction = 0.3
    """An anchor is negative when its IoU with every object is below this value."""
    promote_best: bool = True
    """Also make each object's best anchors positive, at any IoU above 0."""
    border: NonNegative | None = None
    """Anchors that cross the image's border by more pixels than this are ignored. `null` keeps them."""
    ignore_overlap: Fraction = 0.5
    """An anchor with more than this share of its area in an ignored region is never negative."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_sampling(self)
        return self


class FreeAnchor(Section):
    """FreeAnchor's loss, which is used with `anchor_target.matching: free_anchor`."""

    bag_size: Count = 50
    """The number of candidate anchors in each object's bag, chosen by highest IoU. Unless you set it, it is
    [lowered for small objects](free_anchor.md#the-size-of-a-bag)."""
    match_iou: Fraction = 0.6
    """An anchor counts fully as background unless its predicted box has an IoU above this with an object."""
    alpha: Fraction = 0.5
    """The weight of the loss term for the bags. The background term gets 1 − `alpha`."""
    gamma: NonNegative = 2.0
    """The exponent of the focal loss in the background term."""
    box_loss_weight: Positive = 0.75
    """An anchor's likelihood is its score × exp(−`box_loss_weight` × its smooth-L1 box error)."""
    box_weights: BoxWeights = (10.0, 10.0, 5.0, 5.0)
    """The factors that multiply the box deltas `dx, dy, dw, dh`."""
    box_beta: NonNegative = 0.11
    """The β of the smooth-L1 box error."""
    prior: OpenFraction = 0.02
    """The score that every anchor has before training."""


class ProposalTarget(Section):
    """The proposal target layer, which chooses the RoIs that the head learns from."""

    samples: Count = 512
    """The number of RoIs sampled from each image."""
    positive_fraction: Fraction = 0.25
    """The largest share of the sampled RoIs that may be foreground."""
    positive_iou: Fraction = 0.5
    """A RoI is foreground when its IoU with an object is at least this value."""
    negative_iou: Fraction = 0.5
    """A RoI is background when its IoU with every object is below this value."""
    by_object: bool = False
    """Every object gets one foreground RoI before any object gets two."""
    add_ground_truth: bool = True
    """Add the ground-truth boxes to the proposals before sampling."""
    jittered_copies: Whole = 0
    """With `add_ground_truth`, also add this many copies of each ground-truth box. Each side of a copy is
    moved at random by up to 20% of the box."""
    ignore_overlap: Fraction = 0.5
    """A RoI with more than this share of its area in an ignored region is never background."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_sampling(self)
        return self


class Detection(Section):
    """The detection layer, which filters the head's scored boxes into the final detections."""

    score_threshold: Fraction = 0.05
    """A detection must score above this value."""
    nms_iou: Fraction = 0.5
    """NMS removes a box whose IoU with a better box of the same class is above this value."""
    soft_nms_sigma: Positive | None = None
    """Turns on Soft-NMS after plain NMS. Each score is multiplied by exp(−IoU² / `soft_nms_sigma`), using
    the box's highest IoU with a better box of its class."""
    objectness_weight: Fraction = 0.0
    """With a weight w, the score is objectness^w × class probability^(1 − w). RetinaNet ignores this key."""
    vote_iou: Fraction | None = None
    """Turns on box voting. A detection's box becomes the score-weighted mean of the boxes of its class whose
    IoU with it is above this value. Rotated boxes are not voted on."""
    max_detections: Count = 100
    """The number of detections kept for each image or tile. COCO AP uses the same limit."""
    class_thresholds: dict[str, Fraction] | Literal["best"] | None = None
    """A [score threshold for each class](inference.md#a-threshold-for-each-class), used by `predict` and
    `load`."""

    @field_validator("class_thresholds", mode="wrap")
    @classmethod
    def _scores_by_name(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            return validate(value)
        raise ValueError(
            f"{value!r} is not valid; give best, or a score from 0 to 1 for each class, "
            "as in '{cat: 0.4, dog: 0.6}' with a space after each colon"
        )


def _check_sampling(section: AnchorTarget | ProposalTarget) -> None:
    if section.negative_iou > section.positive_iou:
        raise ValueError(
            f"negative_iou ({section.negative_iou}) is above positive_iou ({section.positive_iou}), "
            "so a box could be both positive and negative; lower negative_iou"
        )
    if int(section.samples * section.positive_fraction) == 0:
        raise ValueError(
            "samples × positive_fraction is below 1, so no positive is sampled; raise one of them"
        )
