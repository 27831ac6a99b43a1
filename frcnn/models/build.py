"""Building a detector from a config. The networks themselves take plain arguments and never read it."""

from copy import deepcopy
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from frcnn.anchors.grid import AnchorGenerator
from frcnn.config import Config
from frcnn.models import trunks
from frcnn.models.backbone import PROBE_SIZE, Backbone
from frcnn.models.build_head import build_roi_head, roi_strides
from frcnn.models.build_stages import (
    build_anchor_target_layer,
    build_detection_layer,
    build_free_anchor_matching,
    build_proposal_layer,
)
from frcnn.models.detector import Detector
from frcnn.models.fast_conv import use_fast_convs
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.folding import fold_frozen_norms, set_eps
from frcnn.models.fpn import FeaturePyramid, OneLevel
from frcnn.models.losses import SmoothL1, giou_loss
from frcnn.models.matching import FocalMatching, Matching, SampledMatching
from frcnn.models.parts import Parts
from frcnn.models.retinanet import RetinaNet
from frcnn.models.rpn_head import RpnHead
from frcnn.models.timm_models import TimmModel
from frcnn.models.towers import Towers
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder
from frcnn.structures.rotated_coder import RotatedCoder
from frcnn.utils.errors import UserError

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
            build_roi_head(config, source, backbone, channels, num_classes, parts),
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
    units = RotatedCoder(head.box_weights).units if config.task == "rotated" else head.box_weights
    masks = {"roi_head.mask_branch.classify": OutputRows(False, not config.mask_head.shared_mask)}
    return (masks if config.task == "masks" else {}) | {
        "rpn_head.predict": OutputRows(True, False, (1.0, *weights)),
        "roi_head.classify": OutputRows(False, True, background=True),
        "roi_head.classify_backbone": OutputRows(False, True, background=True),
        "roi_head.regress": OutputRows(False, not head.shared_box, units),
    }


def _features(config: Config, source: TimmModel, own: nn.Module | None) -> tuple[Backbone, nn.Module, int]:
    """Return the backbone, the pyramid, and the number of channels of the pyramid's maps."""
    settings, strides = config.model, sorted({*config.anchors.strides, *roi_strides(config)})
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
