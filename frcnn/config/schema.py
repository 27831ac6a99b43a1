"""The whole configuration. The docstrings here are the text of docs/config.md."""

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
    Whole,
)
from frcnn.config.input import Augment, Input
from frcnn.config.model import Model, RetinaNetSection, RoiHead, Rpn
from frcnn.config.stages import AnchorTarget, Detection, FreeAnchor, Proposal, ProposalTarget
from frcnn.config.train import Eval, Train

Tree = dict[str, Any]


class Config(Section):
    """The top level. `base: FILE` inherits from one other file, found relative to this one."""

    auto: bool = False
    """[Choose](automatic.md) what you did not set, from the data and the machine. `custom.yaml` sets it."""
    seed: Whole = 0
    """All randomness derives from it."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA, or else Apple's GPU, if it is there."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of training. `auto` is bf16 where the hardware has it, fp16 on older GPUs, and fp32 on other CPUs.
    Trained weights run in fp32, unless [you give this again](inference.md#precision)."""
    runtime: Literal["auto", "onnxruntime", "openvino"] = "auto"
    """Runs an [exported model](export.md). `auto` is ONNX Runtime, and in `export` each that is there."""
    data: DataSection = DataSection()
    input: Input = Input()
    augment: Augment = Augment()
    model: Model = Model()
    anchors: Anchors = Anchors()
    rpn: Rpn = Rpn()
    roi_head: RoiHead = RoiHead()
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
        """What the user set, in overrides or in files of their own."""

        def without_unstated(tree: Tree, prefix: str) -> Tree:
            return {
                key: without_unstated(value, f"{prefix}{key}.") if isinstance(value, dict) else value
                for key, value in tree.items()
                if isinstance(value, dict) or prefix + key not in self._unstated
            }

        return without_unstated(self.model_dump(mode="json", exclude_unset=True), "")

    @property
    def matches_freely(self) -> bool:
        return self.anchor_target.matching == "free_anchor"

    @property
    def anchor_delta_weights(self) -> tuple[float, ...]:
        """The first head predicts deltas with the weights that its loss puts on them."""
        return self.free_anchor.box_weights if self.matches_freely else (1.0, 1.0, 1.0, 1.0)

    def epochs_per_validation(self, epochs: float) -> int:
        """In a run of so many epochs. 0 scores only the final weights."""
        if self.eval.every is not None:
            return self.eval.every
        return 1 if self.train.patience else math.ceil(epochs / 4)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError(f"'{device}' is not one of auto, cpu, cuda, cuda:N and mps")
        return device

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.roi_head.kind != "mlp" and self.model.fpn:
            raise ValueError(
                f"roi_head.kind: {self.roi_head.kind} continues the backbone, so it needs model.fpn: false"
            )
        if self.roi_head.kind == "vgg" and self.roi_head.pool_size != 7:
            raise ValueError("VGG's fc6 takes 7×7 bins; set roi_head.pool_size: 7")
        if self.train.patience and self.eval.every == 0:
            raise ValueError(
                "train.patience counts validations, and eval.every: 0 has none; set eval.every: 1"
            )
        return self

    def ignored_keys(self, usual: "Config") -> list[str]:
        """Keys that the user set to something else than `usual` has, and that this model never reads."""
        one_stage, matching = self.model.detector == "retinanet", self.anchor_target.matching
        unread = ["rpn.", "roi_head.", "proposal_target."] if one_stage else ["retinanet."]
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
        """As a run records them, to work from any directory."""
        sections = {}
        for name, section in self:
            if isinstance(section, Section):
                paths = {key: value.resolve() for key, value in section if isinstance(value, Path)}
                sections[name] = section.model_copy(update=paths)
        return self.model_copy(update=sections | {"data": self.data.resolved()})
