"""The sections of the stages: every threshold, count and border rule."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import ValidationError, field_validator, model_validator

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
    """The proposal layer, from every anchor's prediction to the RoI head's input."""

    from_padding: bool = False
    """Anchors over a batch's padding may propose too, as in torchvision."""
    pre_nms_train: Count = 2000
    """Best-scoring anchors kept on each level before NMS, in training."""
    pre_nms_test: Count = 1000
    """The same at inference. It is the one key here that RetinaNet reads."""
    min_size: NonNegative = 0.001
    """A box survives when both sides, after clipping, exceed this many pixels."""
    nms_iou: Fraction = 0.7
    """A box is suppressed by a better one of its level that it overlaps by more than this."""
    post_nms_train: Count = 2000
    """Proposals kept for each image, in training."""
    post_nms_test: Count = 1000
    """The same at inference."""


class AnchorTarget(Section):
    """The anchor target layer, which chooses the anchors that the RPN learns from.

    RetinaNet samples nothing, and takes `nearest` as `iou`. `nearest` reads no thresholds, and FreeAnchor
    only `border` and `ignore_overlap`.
    """

    matching: Literal["iou", "nearest", "free_anchor"] = "iou"
    """By the IoU thresholds below, by [distance](recipe.md), or as the detector [learns](free_anchor.md)."""
    nearest: Count = 9
    """With `nearest`: the positive anchors of each object."""
    samples: Count = 256
    """Anchors sampled from each image."""
    positive_fraction: Fraction = 0.5
    """The most of them that may be positive."""
    positive_iou: Fraction = 0.7
    """An anchor is positive from this IoU with an object."""
    negative_iou: Fraction = 0.3
    """An anchor is negative when its IoU with every object is below this."""
    promote_best: bool = True
    """Each object's best anchors are positive too, at any IoU above 0."""
    border: NonNegative | None = None
    """Anchors that cross the image's border by more pixels than this are ignored. `null` keeps them."""
    ignore_overlap: Fraction = 0.5
    """An anchor with more than this share of its area in an ignored region is never negative."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_sampling(self)
        return self


class FreeAnchor(Section):
    """The loss of `anchor_target.matching: free_anchor`."""

    bag_size: Count = 50
    """Each object's candidates are this many anchors of highest IoU. Unless it is stated, it
    [falls for small objects](free_anchor.md#the-size-of-a-bag)."""
    match_iou: Fraction = 0.6
    """An anchor is wholly background unless its predicted box overlaps an object by more than this."""
    alpha: Fraction = 0.5
    """The weight of the bags' term. The background term has the rest."""
    gamma: NonNegative = 2.0
    """The focal exponent of the background term."""
    box_loss_weight: Positive = 0.75
    """A member's likelihood is its score times exp(−this × its smooth-L1 error)."""
    box_weights: BoxWeights = (10.0, 10.0, 5.0, 5.0)
    """Factors on the deltas `dx, dy, dw, dh`."""
    box_beta: NonNegative = 0.11
    """Smooth-L1's β."""
    prior: OpenFraction = 0.02
    """Every score starts at this."""


class ProposalTarget(Section):
    """The proposal target layer, which chooses the RoIs that the head learns from."""

    samples: Count = 512
    """RoIs sampled from each image."""
    positive_fraction: Fraction = 0.25
    """The most of them that may be foreground."""
    positive_iou: Fraction = 0.5
    """A RoI is foreground from this IoU with an object."""
    negative_iou: Fraction = 0.5
    """A RoI is background when its IoU with every object is below this."""
    by_object: bool = False
    """Every object gets one foreground RoI before any gets two."""
    add_ground_truth: bool = True
    """The objects' own boxes join the proposals."""
    jittered_copies: Whole = 0
    """And so many copies of each, with each side moved by up to a fifth of the box."""
    ignore_overlap: Fraction = 0.5
    """A RoI with more than this share of its area in an ignored region is never background."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_sampling(self)
        return self


class Detection(Section):
    """The last filter, from the head's scores and boxes to detections."""

    score_threshold: Fraction = 0.05
    """A detection must score above this."""
    nms_iou: Fraction = 0.5
    """A box is suppressed by a better one of its class that it overlaps by more than this."""
    soft_nms_sigma: Positive | None = None
    """Soft-NMS: each score left is multiplied by exp(−IoU² / this), for its highest IoU with a better box."""
    objectness_weight: Fraction = 0.0
    """A score is objectness^this × class probability^(1 − this). RetinaNet has no objectness."""
    vote_iou: Fraction | None = None
    """Box voting: a detection becomes the mean of its class's boxes that overlap it by more than this."""
    max_detections: Count = 100
    """Detections kept for each image or tile. COCO AP uses the same limit."""
    class_thresholds: dict[str, Fraction] | Literal["best"] | None = None
    """For `predict` and `load`: [the lowest score of each class](inference.md#a-threshold-for-each-class)."""

    @field_validator("class_thresholds", mode="wrap")
    @classmethod
    def _scores_by_name(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            return validate(value)
        raise ValueError(
            f"give best, or scores up to 1 as in '{{cat: 0.4, dog: 0.6}}' with those spaces, not {value!r}"
        )


def _check_sampling(section: AnchorTarget | ProposalTarget) -> None:
    if section.negative_iou > section.positive_iou:
        raise ValueError(
            f"negative_iou ({section.negative_iou}) is above positive_iou ({section.positive_iou}), "
            "so a box could be both; lower negative_iou"
        )
    if int(section.samples * section.positive_fraction) == 0:
        raise ValueError("samples × positive_fraction leaves no room for a positive; raise one of them")
