"""The config sections that describe the networks."""

from typing import Literal, Self

from pydantic import model_validator

from frcnn.config.fields import (
    BoxWeights,
    Count,
    Fraction,
    Many,
    NonNegative,
    OpenFraction,
    Positive,
    Section,
    Some,
    UserPath,
    Whole,
)


class Model(Section):
    """The kind of detector, its backbone and its feature pyramid."""

    detector: Literal["faster_rcnn", "retinanet"] = "faster_rcnn"
    """Faster R-CNN, or the one-stage [RetinaNet](free_anchor.md). For RetinaNet, start from
    `configs/retinanet.yaml`."""
    backbone: str = "resnet50.tv_in1k"
    """The name of the timm model to use as the backbone."""
    pretrained: bool = True
    """Start from the backbone's published weights."""
    pretrained_file: UserPath | None = None
    """Load the backbone's pretrained weights from this file, instead of downloading them."""
    frozen_stages: Whole | None = None
    """The number of early backbone stages that are not trained. In a pretrained backbone, `null` freezes up
    to 2 stages whose stride is at most 4."""
    frozen_norm: bool | None = None
    """Keep BatchNorm's statistics and scales fixed. `null` does so if the backbone is pretrained."""
    norm_eps: NonNegative | None = None
    """The ε that BatchNorm adds to the variance. `null` keeps the backbone's own value."""
    fpn: bool = True
    """Build a feature pyramid. Without it, the heads read the backbone's map at the single anchor stride."""
    fpn_channels: Count = 256
    """The number of channels of the pyramid's feature maps."""
    normalise: bool = False
    """Apply LayerNorm to the backbone's feature maps. With a pretrained backbone, each channel is also
    standardised on the training data."""
    fpn_top: Literal["subsample", "conv"] = "subsample"
    """How a level that is coarser than the backbone's last map is made: `subsample` takes every second cell
    of the level below, and `conv` uses a strided convolution."""

    @property
    def norm_is_frozen(self) -> bool:
        """Whether the backbone's BatchNorm layers are frozen."""
        return self.pretrained if self.frozen_norm is None else self.frozen_norm

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.pretrained:
            for key in ("pretrained_file", "frozen_stages", "frozen_norm"):
                if getattr(self, key):
                    raise ValueError(f"{key} needs pretrained weights; set {key}: null or pretrained: true")
        if self.norm_eps == 0 and not self.norm_is_frozen:
            raise ValueError("norm_eps: 0 works only with frozen BatchNorm layers; set norm_eps: null")
        return self


class Rpn(Section):
    """The region proposal network's head."""

    channels: Count | None = None
    """The output channels of the RPN's 3×3 convolution. `null` uses the number of input channels."""
    box_beta: NonNegative = 1 / 9
    """The β of the smooth-L1 box loss. 0 gives plain L1. `nearest` matching uses GIoU instead."""
    sampled_backward: bool = True
    """Run the backward pass only at the sampled anchors. `false` gives the same gradients, more slowly."""


class RoiHead(Section):
    """The head that classifies and refines each RoI."""

    kind: Literal["mlp", "conv5", "vgg"] = "mlp"
    """The layers that run on each pooled RoI. `mlp` is two new linear layers, `conv5` is the last stage of a
    ResNet backbone, and `vgg` is fc6 and fc7 of a VGG backbone."""
    hidden: Count = 1024
    """The number of units in each `mlp` layer."""
    strides: Some[Count] | None = None
    """The strides of the levels that RoIs are pooled from. `null` uses the anchor strides up to 32."""
    pool_size: Count = 7
    """The number of bins on each side of RoIAlign's output."""
    sampling_ratio: Count = 2
    """The number of sample points on each side of a RoIAlign bin."""
    aligned: bool = True
    """Shift RoIAlign's sample points by half a cell, so that a cell's value lies at its centre."""
    norm: bool = False
    """Apply LayerNorm after each `mlp` layer."""
    cascade: Many[Fraction] = ()
    """A list of IoU thresholds. For each, the head runs again on the boxes that it has refined, and a box
    with at least that IoU is foreground."""
    cascade_min_score: Fraction = 0.0
    """At inference, a RoI goes on to the cascade's further passes only if one of its scores is above this
    value. The other RoIs are dropped. A `detection.score_threshold` below 0.05 lowers this value too."""
    backbone_logits: bool = False
    """Also classify each RoI directly from the backbone's last two feature maps, and add the logits."""
    iou_targets: bool = False
    """Train a foreground RoI's score toward the IoU of its refined box, instead of toward 1."""
    shared_box: bool = False
    """Predict one box for all classes. Rare classes then benefit from the boxes of common classes."""
    box_weights: BoxWeights = (10.0, 10.0, 5.0, 5.0)
    """The factors that multiply the box deltas `dx, dy, dw, dh`."""
    box_beta: NonNegative = 1 / 9
    """The β of the smooth-L1 box loss. 0 gives plain L1."""


class MaskHead(Section):
    """The branch that predicts a mask for each detection, with `task: masks`."""

    depth: Count = 4
    """The number of 3×3 convolutions."""
    channels: Count = 256
    """The number of channels of each convolution."""
    pool_size: Count = 14
    """The number of bins on each side of RoIAlign's output. A mask has twice as many cells on each side."""
    sampling_ratio: Count = 2
    """The number of sample points on each side of a RoIAlign bin."""
    norm: bool = False
    """Apply GroupNorm after each 3×3 convolution."""
    shared_mask: bool = False
    """Predict one mask for all classes. Rare classes then benefit from the masks of common classes."""
    samples: Count | None = None
    """The most foreground RoIs of one image that the branch learns from in a step. `null` uses them all."""
    loss_weight: Positive = 1.0
    """The factor on the mask loss."""


class RetinaNetSection(Section):
    """RetinaNet's head, and its losses when anchors are matched by IoU."""

    depth: Whole = 4
    """The number of convolutions in the class tower and in the box tower, before the output layer."""
    alpha: Fraction = 0.25
    """The focal loss's weight on positives. Negatives get 1 − `alpha`."""
    gamma: NonNegative = 2.0
    """The exponent of the focal loss. A higher value gives easy anchors less weight."""
    box_beta: NonNegative = 0.11
    """The β of the smooth-L1 box loss. 0 gives plain L1."""
    prior: OpenFraction = 0.01
    """The score that every anchor has before training."""
