"""The sections of the networks."""

from typing import Literal, Self

from pydantic import model_validator

from frcnn.config.fields import (
    BoxWeights,
    Count,
    Fraction,
    Many,
    NonNegative,
    OpenFraction,
    Section,
    Some,
    UserPath,
    Whole,
)


class Model(Section):
    """The kind of detector, its backbone and its feature pyramid."""

    detector: Literal["faster_rcnn", "retinanet"] = "faster_rcnn"
    """Two stages, or [one](free_anchor.md). For one, start from `configs/retinanet.yaml`."""
    backbone: str = "resnet50.tv_in1k"
    """A timm model name."""
    pretrained: bool = True
    """Start from the backbone's published weights."""
    pretrained_file: UserPath | None = None
    """Take those weights from this file, not from the hub."""
    frozen_stages: Whole | None = None
    """Early backbone stages that do not learn. `null` is up to 2 when pretrained, as far as stride 4."""
    frozen_norm: bool | None = None
    """Keep BatchNorm's statistics and scales fixed. `null` does so when pretrained."""
    norm_eps: NonNegative | None = None
    """BatchNorm's ε. `null` is the backbone's own."""
    fpn: bool = True
    """Build a feature pyramid. Without one, the backbone's map at the one anchor stride is used."""
    fpn_channels: Count = 256
    """The pyramid's width."""
    normalise: bool = False
    """LayerNorm on the backbone's maps. When pretrained, each channel is then standardised on the data."""
    fpn_top: Literal["subsample", "conv"] = "subsample"
    """Levels above the backbone's last are every second cell of the one below, or strided convolutions."""

    @property
    def norm_is_frozen(self) -> bool:
        return self.pretrained if self.frozen_norm is None else self.frozen_norm

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.pretrained:
            for key in ("pretrained_file", "frozen_stages", "frozen_norm"):
                if getattr(self, key):
                    raise ValueError(f"{key} needs pretrained weights; set {key}: null or pretrained: true")
        if self.norm_eps == 0 and not self.norm_is_frozen:
            raise ValueError("norm_eps: 0 is for frozen norms; set norm_eps: null")
        return self


class Rpn(Section):
    """The region proposal network's head."""

    channels: Count | None = None
    """The width of its 3×3 convolution. `null` is the width of its input."""
    box_beta: NonNegative = 1 / 9
    """Smooth-L1's β. 0 is plain L1. `nearest` matching has a GIoU loss instead."""
    sampled_backward: bool = True
    """Differentiate only at the sampled anchors. `false` gives the same gradients, more slowly."""


class RoiHead(Section):
    """The head that classifies and refines each RoI."""

    kind: Literal["mlp", "conv5", "vgg"] = "mlp"
    """Two new linear layers, the backbone ResNet's last stage, or the backbone VGG's fc6 and fc7."""
    hidden: Count = 1024
    """The width of the `mlp` layers."""
    strides: Some[Count] | None = None
    """The levels that RoIs are pooled from. `null` is the anchor levels up to stride 32."""
    pool_size: Count = 7
    """RoIAlign's output is this many bins per side."""
    sampling_ratio: Count = 2
    """Each bin averages this many samples per side."""
    aligned: bool = True
    """Shift by half a cell, so that a cell's value lies at its centre."""
    norm: bool = False
    """LayerNorm after each `mlp` layer."""
    cascade: Many[Fraction] = ()
    """Each entry adds a pass of the same head over its own boxes, with that foreground IoU."""
    backbone_logits: bool = False
    """Add to the class logits a linear classifier of the backbone's last two maps under the RoI."""
    iou_targets: bool = False
    """A foreground RoI's score learns the IoU of its refined box, and not 1."""
    shared_box: bool = False
    """One box for all classes, not one each. Rare classes then learn from the common ones' boxes."""
    box_weights: BoxWeights = (10.0, 10.0, 5.0, 5.0)
    """Factors on the deltas `dx, dy, dw, dh`."""
    box_beta: NonNegative = 1 / 9
    """Smooth-L1's β. 0 is plain L1."""


class RetinaNetSection(Section):
    """The one-stage head, and its losses under IoU matching."""

    depth: Whole = 4
    """Convolutions in each of the class and box towers, before the output."""
    alpha: Fraction = 0.25
    """The focal loss's weight on positives. Negatives have the rest."""
    gamma: NonNegative = 2.0
    """The focal exponent."""
    box_beta: NonNegative = 0.11
    """Smooth-L1's β. 0 is plain L1."""
    prior: OpenFraction = 0.01
    """Every score starts at this."""
