"""The whole configuration. The docstrings here are the text of docs/config.md."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from frcnn.config.anchors import Anchors
from frcnn.config.fields import (
    BoxWeights,
    Count,
    Fraction,
    Many,
    NonNegative,
    OpenFraction,
    Pair,
    Positive,
    Section,
    Some,
    SplitName,
    UserPath,
    Whole,
)
from frcnn.config.stages import AnchorTarget, Detection, FreeAnchor, Proposal, ProposalTarget

MAX_INPUT_SIDE = 16384


class Data(Section):
    """Where the dataset is. See [datasets](datasets.md)."""

    root: UserPath | None = None
    """The dataset's folder. A relative path starts at the working directory."""
    format: Literal["voc", "coco", "yolo"] | None = None
    """Needed only when the folder holds labels in more than one format."""
    train: Some[SplitName] | None = None
    """The split, or list of splits, to train on. `null` finds it by name."""
    val: Some[SplitName] | None = None
    """The split, or list of splits, to score. `null` finds it by name, or else holds images out."""
    holdout: OpenFraction = 0.2
    """The share of the training images held out when there is no validation split."""
    difficult: Literal["ignore", "train"] = "ignore"
    """Whether training ignores VOC's difficult objects or learns them. Scoring always ignores them."""
    on_size_mismatch: Literal["stop", "keep", "rescale"] = "stop"
    """When a recorded size is not the image's: stop, keep the boxes as written, or rescale them."""
    on_outside: Literal["stop", "clip"] = "stop"
    """When more than half of a box lies outside its image: stop, or clip it."""
    on_missing_image: Literal["stop", "skip"] = "stop"
    """When labels have no image file: stop, or leave them out."""
    on_unlabelled: Literal["skip", "background"] | None = None
    """For images with no label file. `null` is `background` for YOLO, whose custom that is, else `skip`."""
    workers: Whole | None = None
    """Processes that load images. `null` is one on a CPU, and up to 8 for each GPU."""


class Input(Section):
    """The size at which the network sees an image. The aspect ratio is always kept."""

    short_side: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] = 800
    """Images are resized to this shorter side."""
    long_side: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] | None = None
    """A cap on the longer side. `null` is 5/3 of `short_side`: 1000 for 600, and 1333 for 800."""
    pad_multiple: Count = 32
    """Batches are padded to a multiple of this."""
    resize: Literal["antialias", "torchvision"] = "antialias"
    """Both are bilinear. `torchvision` does not antialias, and rounds sizes down."""
    tile: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] | None = None
    """Work on [tiles](inference.md#large-images) of this side at native resolution, in place of resizing."""
    tile_overlap: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """The share of a tile's side that it has in common with the next."""
    tile_zoom: Annotated[float, Field(gt=0, le=8)] = 1.0
    """Tiles are enlarged by this factor."""

    @property
    def longest(self) -> int:
        return self.long_side or round(self.short_side * 5 / 3)

    @property
    def overlap(self) -> int:
        """In pixels."""
        return math.ceil((self.tile or 0) * self.tile_overlap)

    @property
    def usual_side(self) -> float:
        """The shorter side of what the network sees."""
        return self.short_side if self.tile is None else self.tile * self.tile_zoom

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.long_side is not None and self.long_side < self.short_side:
            raise ValueError(
                f"long_side ({self.long_side}) is below short_side ({self.short_side}); raise long_side"
            )
        if self.tile is None and self.tile_zoom != 1:
            raise ValueError("tile_zoom enlarges tiles; set tile too, or tile_zoom: 1")
        return self


class Augment(Section):
    """Random changes to the training images."""

    flip: Fraction = 0.5
    """The probability of a left-right flip."""
    vertical_flip: Fraction = 0.0
    """The probability of an upside-down flip."""
    multi_scale: Some[Positive] = (1.0,)
    """Each step multiplies the input size by one of these."""
    scale_jitter: Pair | None = None
    """`[low, high]`: each image is zoomed by a factor from this range, then cropped to the input size."""
    color_jitter: Fraction = 0.0
    """Brightness, contrast and saturation are each multiplied by a factor within 1 ± this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.scale_jitter is not None and self.scale_jitter[0] > self.scale_jitter[1]:
            raise ValueError("scale_jitter is [low, high]; swap the two")
        if max(*self.multi_scale, *self.scale_jitter or (1,)) > 8:
            raise ValueError("multi_scale and scale_jitter are factors up to 8, such as 1.25, not pixels")
        return self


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
    """Smooth-L1's β. 0 is plain L1."""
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
    """RoIAlign's output is this many bins a side."""
    sampling_ratio: Count = 2
    """Each bin averages this many samples a side."""
    aligned: bool = True
    """Shift by half a cell, so that a cell's value lies at its centre."""
    shared_box: bool = False
    """One box for all classes, not one each. Rare classes then learn from the common ones' boxes."""
    box_weights: BoxWeights = (10.0, 10.0, 5.0, 5.0)
    """Factors on the offsets `dx, dy, dw, dh`."""
    box_beta: NonNegative = 1 / 9
    """Smooth-L1's β. 0 is plain L1."""


class RetinaNet(Section):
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


class Train(Section):
    """The optimiser and its schedule."""

    epochs: Count = 12
    """Passes over the training split."""
    steps: Count | None = None
    """Optimiser steps. Wins over `epochs`."""
    batch_size: Count = 8
    """Images in one optimiser step, over all processes."""
    accumulate: Count = 1
    """Run each process's share of a batch in this many parts, which needs less memory."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD with momentum, or AdamW."""
    lr: Positive | None = None
    """The peak learning rate. `null` is 0.00125 an image for SGD, and 0.0001 for AdamW."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or AdamW's β1."""
    weight_decay: NonNegative | None = None
    """Applied to weights, not to biases or norms. `null` is 0.0001 for SGD, and 0.05 for AdamW."""
    warmup_steps: Whole = 500
    """The rate rises linearly over this many steps, or over a quarter of the run if that is fewer."""
    schedule: Literal["step", "cosine"] = "cosine"
    """How the rate decays."""
    decay_at: Many[Fraction] = (2 / 3, 8 / 9)
    """With `step`: the fractions of the run at which the rate is multiplied by `decay_factor`."""
    decay_factor: Fraction = 0.1
    """See `decay_at`."""
    clip_norm: Positive | None = 10.0
    """The gradient's norm is cut to this. `null` turns clipping off."""
    ema: OpenFraction | None = None
    """Keep a moving average of the weights with this decay, and score and save the average."""
    init_from: UserPath | None = None
    """A run, weights file or torchvision state dict to [fine-tune](training.md#fine-tuning) from."""
    compile: bool = False
    """Run `torch.compile` on the backbone, the pyramid and the heads. The first steps take minutes."""
    checkpoint_epochs: Count = 1
    """Epochs between checkpoints."""
    checkpoint_minutes: Positive = 15
    """A checkpoint is also written when the last is this old."""
    checkpoint_count: Annotated[int, Field(ge=2)] = 2
    """How many are kept."""
    log_every: Count = 10
    """Steps between reads of the losses. Each read makes the host wait for the GPU."""

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"batch_size ({self.batch_size}) does not split into {self.accumulate} equal parts; "
                "change accumulate or batch_size"
            )
        return self


class Eval(Section):
    """Scoring."""

    every: Whole | None = None
    """Epochs between validations. 0 scores only the final weights; `null` scores up to 4 times a run."""
    batch_size: Count | None = None
    """`null` is 1 on a CPU and 8 on a GPU. Only images of the same padded size share a batch."""
    pictures: Whole = 8
    """How many validation images are drawn with their detections."""


class Config(Section):
    """The top level. `base: FILE` inherits from one other file, found relative to this one."""

    seed: Whole = 0
    """All randomness derives from it."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes CUDA when it is there."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs, and fp32 on other CPUs."""
    data: Data = Data()
    input: Input = Input()
    augment: Augment = Augment()
    model: Model = Model()
    anchors: Anchors = Anchors()
    rpn: Rpn = Rpn()
    roi_head: RoiHead = RoiHead()
    retinanet: RetinaNet = RetinaNet()
    proposal: Proposal = Proposal()
    anchor_target: AnchorTarget = AnchorTarget()
    free_anchor: FreeAnchor = FreeAnchor()
    proposal_target: ProposalTarget = ProposalTarget()
    detection: Detection = Detection()
    train: Train = Train()
    eval: Eval = Eval()

    @property
    def matches_freely(self) -> bool:
        return self.anchor_target.matching == "free_anchor"

    @property
    def anchor_offset_units(self) -> tuple[float, ...]:
        """The first head predicts offsets with the weights that its loss puts on them."""
        return self.free_anchor.box_weights if self.matches_freely else (1.0, 1.0, 1.0, 1.0)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError(f"'{device}' is not one of auto, cpu, cuda and cuda:N")
        return device

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.roi_head.kind != "mlp" and self.model.fpn:
            raise ValueError(
                f"roi_head.kind: {self.roi_head.kind} continues the backbone, so it needs model.fpn: false"
            )
        if self.roi_head.kind == "vgg" and self.roi_head.pool_size != 7:
            raise ValueError("VGG's fc6 takes 7×7 bins; set roi_head.pool_size: 7")
        return self

    def with_absolute_paths(self) -> Self:
        """As a run records them, to work from any directory."""
        sections = {}
        for name, section in self:
            if isinstance(section, Section):
                paths = {key: value.resolve() for key, value in section if isinstance(value, Path)}
                sections[name] = section.model_copy(update=paths)
        return self.model_copy(update=sections)
