"""The whole configuration. docs/config.md is generated from the docstrings of its keys."""

import math
import re
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PrivateAttr, field_validator, model_validator

from frcnn.config.anchors import Anchors
from frcnn.config.data import DataSection
from frcnn.config.fields import (
    Section,
    Task,
    Whole,
)
from frcnn.config.input import Augment, Input
from frcnn.config.model import MaskHead, Model, RetinaNetSection, RoiHead, Rpn
from frcnn.config.stages import AnchorTarget, Detection, FreeAnchor, Proposal, ProposalTarget
from frcnn.config.train import Eval, Train

Tree = dict[str, Any]


class Config(Section):
    """These keys belong to no section. `base: FILE` inherits from FILE, a path relative to this config."""

    task: Task = "boxes"
    """What the model predicts for each object: an upright box, a box with a [mask](masks.md), or a
    [rotated box](rotated.md)."""
    auto: bool = False
    """Whether to [choose the settings](automatic.md) that you did not set, from the data and the machine."""
    auto_limits: bool = False
    """Whether the `proposal` limits that a shipped config sets may rise for
    [crowded images](automatic.md#limits). Limits that you set yourself never change."""
    seed: Whole = 0
    """The seed of every random choice in a run."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` prefers CUDA, then Apple's GPU, then the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The number format for training. `auto` is bf16 where the hardware supports it, fp16 on most older GPUs,
    and fp32 otherwise. Inference uses fp32, unless [you set this key for it](inference.md#precision)."""
    runtime: Literal["auto", "onnxruntime", "openvino"] = "auto"
    """The program that runs an [exported model](export.md). `auto` is ONNX Runtime, except that `export`
    checks its result in every runtime that is installed."""
    data: DataSection = DataSection()
    input: Input = Input()
    augment: Augment = Augment()
    model: Model = Model()
    anchors: Anchors = Anchors()
    rpn: Rpn = Rpn()
    roi_head: RoiHead = RoiHead()
    mask_head: MaskHead = MaskHead()
    retinanet: RetinaNetSection = RetinaNetSection()
    proposal: Proposal = Proposal()
    anchor_target: AnchorTarget = AnchorTarget()
    free_anchor: FreeAnchor = FreeAnchor()
    proposal_target: ProposalTarget = ProposalTarget()
    detection: Detection = Detection()
    train: Train = Train()
    eval: Eval = Eval()

    _unstated: frozenset[str] = PrivateAttr(frozenset())  # dotted keys that a shipped config or frcnn set

    def stated(self) -> Tree:
        """Return the settings that the user set, in overrides or in config files of their own."""

        def without_unstated(tree: Tree, prefix: str) -> Tree:
            kept: Tree = {}
            for key, value in tree.items():
                if not (isinstance(value, dict) and value):
                    kept |= {} if prefix + key in self._unstated else {key: value}
                elif stated := without_unstated(value, f"{prefix}{key}."):
                    kept[key] = stated
            return kept

        return without_unstated(self.model_dump(mode="json", exclude_unset=True), "")

    @property
    def matches_freely(self) -> bool:
        return self.anchor_target.matching == "free_anchor"

    @property
    def kind_of_model(self) -> str:
        """The settings that decide which other keys have an effect, as words for a message."""
        return f"{self.model.detector} with {self.anchor_target.matching} matching and task={self.task}"

    @property
    def anchor_delta_weights(self) -> tuple[float, ...]:
        """The factors on the box deltas that the RPN or RetinaNet predicts at the anchors."""
        return self.free_anchor.box_weights if self.matches_freely else (1.0, 1.0, 1.0, 1.0)

    def epochs_per_validation(self, epochs: float) -> int:
        """Return the epochs between validations in a run of `epochs`. 0 means to validate only at the end."""
        if self.eval.every is not None:
            return self.eval.every
        return 1 if self.train.patience else math.ceil(epochs / 4)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError(
                f"'{device}' is not one of auto, cpu, cuda, cuda:N and mps. The first GPU is cuda:0"
            )
        return device

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.roi_head.kind != "mlp" and self.model.fpn:
            raise ValueError(
                f"roi_head.kind: {self.roi_head.kind} uses the backbone's last layers as the head, "
                "so it needs model.fpn: false"
            )
        if self.roi_head.kind == "vgg" and self.roi_head.pool_size != 7:
            raise ValueError("VGG's fc6 takes 7×7 bins; set roi_head.pool_size: 7")
        if self.task != "boxes" and self.model.detector == "retinanet":
            raise ValueError(f"task: {self.task} needs a RoI head, which RetinaNet lacks; use another config")
        if self.train.patience and self.eval.every == 0:
            raise ValueError(
                "train.patience counts validations, and eval.every: 0 has none; set eval.every: 1"
            )
        return self

    def ignored_keys(self, usual: "Config") -> list[str]:
        """Return the keys that the user changed, compared with `usual`, but that this model never reads."""
        one_stage, matching = self.model.detector == "retinanet", self.anchor_target.matching
        unread = ["rpn.", "roi_head.", "proposal_target."] if one_stage else ["retinanet."]
        if self.task == "rotated":
            unread += ["detection.vote_iou"]
        if self.task != "masks":
            unread += ["mask_head."]
        if one_stage:
            unread += ["detection.objectness_weight", *["anchor_target.matching"] * (matching == "nearest")]
        if one_stage or matching != "nearest":
            unread += ["anchor_target.nearest"]
        if matching == "free_anchor" or (matching == "nearest" and not one_stage):
            unread += [f"anchor_target.{key}" for key in ("positive_iou", "negative_iou", "promote_best")]
            unread += ["rpn.box_beta"]
        keys = [
            f"{name}.{key}" for name, keys in self.stated().items() if isinstance(keys, dict) for key in keys
        ]
        return [
            key
            for key in keys
            if key.startswith(tuple(unread)) and attrgetter(key)(self) != attrgetter(key)(usual)
        ]

    def with_absolute_paths(self) -> Self:
        """Return the config with absolute paths, so that a run that saves it works from any directory."""
        sections = {}
        for name, section in self:
            if isinstance(section, Section):
                paths = {key: value.resolve() for key, value in section if isinstance(value, Path)}
                sections[name] = section.model_copy(update=paths)
        return self.model_copy(update=sections | {"data": self.data.resolved()})
