"""Building a detector from a config. The networks themselves take plain arguments and never read it."""

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

from frcnn.anchors.grid import AnchorGenerator
from frcnn.config import Config
from frcnn.models import trunks
from frcnn.models.backbone import PROBE_SIZE, Backbone
from frcnn.models.build_stages import (
    build_anchor_target_layer,
    build_detection_layer,
    build_free_anchor_matching,
    build_proposal_layer,
    build_proposal_target_layer,
)
from frcnn.models.cascade import CascadeHead
from frcnn.models.detector import Detector
from frcnn.models.fast_conv import use_fast_convs
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.folding import fold_frozen_norms, set_eps
from frcnn.models.fpn import FeaturePyramid, OneLevel
from frcnn.models.losses import SmoothL1, giou_loss
from frcnn.models.matching import FocalMatching, Matching, SampledMatching
from frcnn.models.parts import HeadInputs, Parts
from frcnn.models.pooling import BackboneClassifier, Pooler
from frcnn.models.retinanet import RetinaNet
from frcnn.models.roi_head import BoxHead, RoIHead
from frcnn.models.rpn_head import RpnHead
from frcnn.models.timm_models import TimmModel
from frcnn.models.towers import Towers
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder, DeltaCoder
from frcnn.utils.errors import UserError

T = TypeVar("T")
TWO_STAGE_PARTS = {
    "roi_head",
    "roi_branch",
    "rpn_box_loss",
    "sampler",
    "proposal_layer",
    "proposal_target_layer",
}


class OutputRows(NamedTuple):
    """The meaning of an output layer's rows. They are ordered by anchor shape, then class, then value."""

    by_shape: bool  # whether each anchor shape has its own rows
    by_class: bool  # whether each class has its own rows
    units: tuple[float, ...] = (1.0,)  # the factor that multiplies each predicted value
    background: bool = False  # whether a background class comes before the others


def build_detector(
    config: Config, num_classes: int, load_pretrained: bool = True, parts: Parts | None = None
) -> Detector:
    """Return the detector that `config` describes, in training mode.

    Args:
        config: The settings of the run.
        num_classes: The number of classes, not counting the background.
        load_pretrained: Pass False if saved weights will replace the initial ones.
        parts: Objects that replace the configured parts.
    """
    parts, settings = parts or Parts(), config.model
    one_stage = settings.detector == "retinanet"
    source = TimmModel(settings.backbone, load_pretrained and settings.pretrained, settings.pretrained_file)
    backbone, fpn, channels = _features(config, source, parts.backbone)
    anchor_coder = parts.box_coder if one_stage and parts.box_coder else ANCHOR_CODER
    shared: dict[str, Any] = {
        "backbone": backbone,
        "fpn": fpn,
        "anchor_generator": AnchorGenerator.of(config.anchors),
        "anchor_coder": anchor_coder,
        "matching": parts.matching or _matching(config, parts, anchor_coder),
        "detection_layer": parts.detection_layer or build_detection_layer(config),
        "num_classes": num_classes,
    }
    shapes, weights, prior = config.anchors.most_shapes(), config.anchor_delta_weights, _prior(config, parts)
    model: Detector
    if one_stage:
        if unused := sorted(parts.names().keys() & TWO_STAGE_PARTS):
            raise UserError(f"RetinaNet has no {' or '.join(unused)}. Remove that from frcnn.Parts(...).")
        towers = Towers(channels, config.retinanet.depth, shapes, num_classes, prior, weights)
        model = RetinaNet(towers, config.proposal.pre_nms_test, **shared)
    else:
        model = FasterRCNN(
            RpnHead(channels, config.rpn.channels or channels, shapes, prior, weights),
            parts.proposal_layer or build_proposal_layer(config),
            _roi_head(config, source, backbone, channels, num_classes, parts),
            config.rpn.sampled_backward and not config.matches_freely and parts.matching is None,
            **shared,
        )
    _set_up_norms(model, config, channels, own_backbone=parts.backbone is not None)
    use_fast_convs(model)
    return model.to(memory_format=torch.channels_last).train()


def output_layers(config: Config) -> dict[str, OutputRows]:
    """Return the layers whose size depends on the anchors or the classes, by module name."""
    weights, head = config.anchor_delta_weights, config.roi_head
    if config.model.detector == "retinanet":
        return {"towers.classify": OutputRows(True, True), "towers.regress": OutputRows(True, False, weights)}
    return {
        "rpn_head.predict": OutputRows(True, False, (1.0, *weights)),
        "roi_head.classify": OutputRows(False, True, background=True),
        "roi_head.classify_backbone": OutputRows(False, True, background=True),
        "roi_head.regress": OutputRows(False, not head.shared_box, head.box_weights),
    }


def _features(config: Config, source: TimmModel, own: nn.Module | None) -> tuple[Backbone, nn.Module, int]:
    """Return the backbone, the pyramid, and the number of channels of the pyramid's maps."""
    settings, strides = config.model, sorted({*config.anchors.strides, *_roi_strides(config)})
    if not settings.fpn and len(strides) > 1:
        raise UserError(
            "With model.fpn=false there is only one feature map, but several strides are set. "
            "Set anchors.strides to a single stride, such as [16]."
        )
    body = source.feature_extractor(None if settings.fpn else strides[0]) if own is None else deepcopy(own)
    frozen = settings.frozen_stages if settings.pretrained and own is None else settings.frozen_stages or 0
    backbone = Backbone(body, settings.fpn, frozen, min(16, strides[0]) if settings.normalise else None)
    if settings.fpn:
        width = settings.fpn_channels
        return backbone, FeaturePyramid(backbone.channels, strides, width, settings.fpn_top), width
    if strides[0] not in backbone.channels:
        raise UserError(
            f"The backbone has feature maps at strides {list(backbone.channels)}, but not at {strides[0]}. "
            "Set anchors.strides to one of those strides."
        )
    return backbone, OneLevel(strides[0]), backbone.channels[strides[0]]


def _roi_strides(config: Config) -> list[int]:
    """Return the strides of the pyramid levels that RoIs are pooled from."""
    if config.roi_head.strides is not None and config.model.detector != "retinanet":
        return sorted(set(config.roi_head.strides))
    anchor_strides = config.anchors.strides
    return [stride for stride in anchor_strides if stride <= 32] or [anchor_strides[0]]


def _prior(config: Config, parts: Parts) -> float:
    """Return the score that every anchor has before training."""
    if config.matches_freely:
        return config.free_anchor.prior
    if config.model.detector == "retinanet":
        return config.retinanet.prior
    given_nearest = isinstance(parts.anchor_target_layer, NearestAnchorTargetLayer)
    return 0.01 if given_nearest or config.anchor_target.matching == "nearest" else 0.5


def _matching(config: Config, parts: Parts, box_coder: BoxCoder) -> Matching:
    """Return the object that computes the losses of the RPN, or of RetinaNet."""
    one_stage = config.model.detector == "retinanet"
    box_loss = parts.box_loss if one_stage else parts.rpn_box_loss
    if config.matches_freely:
        if box_loss or parts.anchor_target_layer:
            raise UserError(
                "FreeAnchor cannot use the box loss or the anchor target layer that you passed. "
                "Remove that part, or set anchor_target.matching=iou."
            )
        return build_free_anchor_matching(config, box_coder)
    layer = parts.anchor_target_layer or build_anchor_target_layer(config)
    if not one_stage:
        return SampledMatching(
            layer, box_loss or SmoothL1(config.rpn.box_beta), box_loss or giou_loss, box_coder
        )
    if not hasattr(layer, "label"):
        raise UserError(
            "RetinaNet learns from all anchors, but your anchor_target_layer only samples them. "
            "Pass an AnchorTargetLayer or a subclass of it, or pass your own matching."
        )
    focal, labeller = config.retinanet, cast(AnchorTargetLayer, layer)
    return FocalMatching(labeller, box_loss or SmoothL1(focal.box_beta), focal.alpha, focal.gamma, box_coder)


def _roi_head(
    config: Config, source: TimmModel, backbone: Backbone, channels: int, num_classes: int, parts: Parts
) -> RoIHead:
    """Return the RoI head: the configured one with any branch added, or the caller's own."""
    head = _box_head(config, source, backbone, channels, num_classes, parts)
    inputs = HeadInputs(head, channels, _roi_strides(config), num_classes)
    if parts.roi_branch is not None:
        head.branches.append(_make_part(parts.roi_branch, inputs))
    if parts.roi_head is None:
        return head
    own_head = _make_part(parts.roi_head, inputs)
    if head.branches and head not in own_head.modules():
        raise UserError(
            "The roi_branch is added to the configured head, which your roi_head does not use. "
            "Keep inputs.configured in your head, or remove roi_branch from frcnn.Parts(...)."
        )
    return own_head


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
        "pooler": Pooler(_roi_strides(config), settings.pool_size, settings.sampling_ratio, settings.aligned),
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
    return CascadeHead(settings.cascade, labeller, **arguments) if settings.cascade else BoxHead(**arguments)


def _trunk(config: Config, source: TimmModel, channels: int) -> tuple[nn.Module, int]:
    """Return the RoI head's trunk, and the length of the vectors that it outputs."""
    head = config.roi_head
    if head.kind == "mlp":
        return trunks.mlp(channels * head.pool_size**2, head.hidden, norm=head.norm), head.hidden
    family, part = ("ResNet", "layer4") if head.kind == "conv5" else ("VGG", "pre_logits.fc2")
    donor = source.create()
    if part not in dict(donor.named_modules()) or _roi_strides(config) != [16]:
        raise UserError(
            f"roi_head.kind: {head.kind} needs a {family} as model.backbone and anchors.strides: [16]. "
            "With other backbones or strides, use roi_head.kind: mlp."
        )
    if head.kind == "conv5":
        return trunks.Conv5(donor.layer4), donor.num_features
    return trunks.vgg_classifier(donor), donor.pre_logits.fc2.out_channels


def _set_up_norms(model: Detector, config: Config, channels: int, own_backbone: bool) -> None:
    """Freeze the pretrained BatchNorms, and fold them into their convolutions.

    In a backbone that the caller passed, this happens only if `model.frozen_norm` is true.
    """
    settings, bins = config.model, config.roi_head.pool_size
    conv5 = [module for module in model.modules() if isinstance(module, trunks.Conv5)]
    pretrained = nn.ModuleList([model.backbone, *conv5])
    norms = [module for module in pretrained.modules() if isinstance(module, nn.BatchNorm2d)]
    if norms and (settings.frozen_norm if own_backbone else settings.norm_is_frozen):
        for norm in norms:
            norm.requires_grad_(False)
        image, size = torch.zeros(1, *PROBE_SIZE, 3, requires_grad=True), torch.tensor([PROBE_SIZE])
        pooled = torch.zeros(1, bins, bins, channels, requires_grad=True)
        fold_frozen_norms(
            pretrained.eval(),
            lambda: [*model.backbone(image, size).values(), *(each(pooled) for each in conv5)],
        )
    for norm in norms if settings.norm_eps is not None else ():
        set_eps(norm, settings.norm_eps or 0)
