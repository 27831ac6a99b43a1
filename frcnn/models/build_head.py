"""Building the RoI head and its branches from a config."""

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import nn

from frcnn.config import Config
from frcnn.config.stages import Detection
from frcnn.models import trunks
from frcnn.models.backbone import Backbone
from frcnn.models.build_stages import (
    build_proposal_target_layer,
)
from frcnn.models.cascade import CascadeHead
from frcnn.models.losses import SmoothL1
from frcnn.models.mask_head import MaskBranch
from frcnn.models.parts import HeadInputs, Parts
from frcnn.models.pooling import BackboneClassifier, Pooler
from frcnn.models.roi_head import BoxHead, RoIHead
from frcnn.models.rotated_head import RotatedHead
from frcnn.models.timm_models import TimmModel
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.structures.box_coder import DeltaCoder
from frcnn.structures.rotated_coder import RotatedCoder
from frcnn.utils.errors import UserError

T = TypeVar("T")


def build_roi_head(
    config: Config, source: TimmModel, backbone: Backbone, channels: int, num_classes: int, parts: Parts
) -> RoIHead:
    """Return the RoI head: the configured one with any branch added, or the caller's own."""
    head = _box_head(config, source, backbone, channels, num_classes, parts)
    inputs = HeadInputs(head, channels, roi_strides(config), num_classes)
    if config.task == "masks":
        head.mask_branch = _mask_branch(config, inputs)
    if parts.roi_branch is not None:
        head.branches.append(_make_part(parts.roi_branch, inputs))
    if parts.roi_head is None:
        return head
    own_head = _make_part(parts.roi_head, inputs)
    if head.all_branches and head not in own_head.modules():
        raise UserError(
            "A roi_branch or mask branch is added to the configured head, which your roi_head does not use. "
            "Keep inputs.configured in your head, or train without the branch."
        )
    return own_head


def roi_strides(config: Config) -> list[int]:
    """Return the strides of the pyramid levels that RoIs are pooled from."""
    if config.roi_head.strides is not None and config.model.detector != "retinanet":
        return sorted(set(config.roi_head.strides))
    anchor_strides = config.anchors.strides
    return [stride for stride in anchor_strides if stride <= 32] or [anchor_strides[0]]


def _make_part(part: Callable[[HeadInputs], T], inputs: HeadInputs) -> T:
    """Return the module that the class or function `part` makes. A ready-made module is copied."""
    return cast(T, deepcopy(part)) if isinstance(part, nn.Module) else part(inputs)


def _box_head(
    config: Config, source: TimmModel, backbone: Backbone, channels: int, num_classes: int, parts: Parts
) -> BoxHead:
    settings, configured = config.roi_head, build_proposal_target_layer(config)
    layer = parts.proposal_target_layer or replace(configured, sampler=parts.sampler or configured.sampler)
    if isinstance(layer, ProposalTargetLayer):
        labeller, max_foreground = layer, int(layer.samples * layer.positive_fraction)
    else:  # a plain function only samples, and may return any number of foreground RoIs
        labeller, max_foreground = configured, sys.maxsize
    trunk, width = _trunk(config, source, channels)
    classifier = BackboneClassifier(backbone.channels, num_classes) if settings.backbone_logits else None
    arguments: dict[str, Any] = {
        "pooler": Pooler(roi_strides(config), settings.pool_size, settings.sampling_ratio, settings.aligned),
        "trunk": trunk,
        "width": width,
        "num_classes": num_classes,
        "proposal_target_layer": layer,
        "max_foreground": max_foreground,
        "box_coder": parts.box_coder or DeltaCoder(settings.box_weights),
        "box_loss": parts.box_loss or SmoothL1(settings.box_beta),
        "shared_box": settings.shared_box,
        "iou_targets": settings.iou_targets,
        "objectness_weight": config.detection.objectness_weight,
        "classify_backbone": classifier,
    }
    min_score, threshold = settings.cascade_min_score, config.detection.score_threshold
    if threshold < Detection().score_threshold:  # the user asks for weak detections, so their RoIs must stay
        min_score = min(min_score, threshold)
    if config.task == "rotated":
        arguments["box_coder"] = parts.box_coder or RotatedCoder(settings.box_weights)
        return RotatedHead(settings.cascade, labeller, min_score, **arguments)
    if settings.cascade:
        return CascadeHead(settings.cascade, labeller, min_score, **arguments)
    return BoxHead(**arguments)


def _mask_branch(config: Config, inputs: HeadInputs) -> MaskBranch:
    settings = config.mask_head
    return MaskBranch(
        Pooler(inputs.strides, settings.pool_size, settings.sampling_ratio, config.roi_head.aligned),
        inputs.channels,
        1 if settings.shared_mask else inputs.num_classes,
        **settings.model_dump(include={"depth", "channels", "norm", "samples", "loss_weight"}),
    )


def _trunk(config: Config, source: TimmModel, channels: int) -> tuple[nn.Module, int]:
    """Return the RoI head's trunk, and the length of the vectors that it outputs."""
    head = config.roi_head
    if head.kind == "mlp":
        return trunks.mlp(channels * head.pool_size**2, head.hidden, norm=head.norm), head.hidden
    family, part = ("ResNet", "layer4") if head.kind == "conv5" else ("VGG", "pre_logits.fc2")
    donor = source.create()
    if part not in dict(donor.named_modules()) or roi_strides(config) != [16]:
        raise UserError(
            f"roi_head.kind: {head.kind} needs a {family} as model.backbone and anchors.strides: [16]. "
            "With other backbones or strides, use roi_head.kind: mlp."
        )
    if head.kind == "conv5":
        return trunks.Conv5(donor.layer4), donor.num_features
    return trunks.vgg_classifier(donor), donor.pre_logits.fc2.out_channels
