"""From a config to a detector. Nothing else in models/ or stages/ reads the config."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from frcnn.anchors.grid import AnchorGenerator
from frcnn.config import Config
from frcnn.config.fields import Section
from frcnn.models import trunks
from frcnn.models.backbone import PROBE_SIZE, Backbone
from frcnn.models.cascade import CascadeHead
from frcnn.models.detector import Detector
from frcnn.models.fast_conv import use_fast_convs
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.folding import fold_frozen_norms, set_eps
from frcnn.models.fpn import FeaturePyramid, OneLevel
from frcnn.models.free_anchor import FreeAnchorMatching
from frcnn.models.losses import SmoothL1, giou_loss
from frcnn.models.matching import FocalMatching, Matching, NearestMatching, SampledMatching
from frcnn.models.parts import HeadInputs, Parts
from frcnn.models.retinanet import RetinaNet
from frcnn.models.roi_head import BackboneClassifier, BoxHead, Pooler, RoIHead
from frcnn.models.rpn_head import RpnHead
from frcnn.models.timm_models import TimmModel
from frcnn.models.towers import Towers
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import ProposalLayer
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.stages.sampling import sample_by_object, sample_randomly
from frcnn.utils.errors import UserError

T = TypeVar("T")


class OutputRows(NamedTuple):
    """What the rows of an output layer stand for. They run by anchor shape, then class, then value."""

    by_shape: bool
    by_class: bool
    units: tuple[float, ...] = (1.0,)  # the factor on each value
    background: bool = False  # a class before the others


def build_detector(
    config: Config, num_classes: int, load_pretrained: bool = True, parts: Parts | None = None
) -> Detector:
    """Pass `load_pretrained=False` when saved weights will replace the initial ones."""
    parts, settings = parts or Parts(), config.model
    source = TimmModel(settings.backbone, load_pretrained and settings.pretrained, settings.pretrained_file)
    backbone, fpn, channels = _features(config, source, parts.backbone)
    shared: dict[str, Any] = {
        "backbone": backbone,
        "fpn": fpn,
        "anchor_generator": AnchorGenerator.of(config.anchors),
        "matching": parts.matching or _matching(config, parts),
        "detection_layer": parts.detection_layer or from_sections(DetectionLayer, config.detection),
        "num_classes": num_classes,
    }
    shapes, weights = config.anchors.most_shapes(), config.anchor_delta_weights
    model: Detector
    if settings.detector == "retinanet":
        if unused := parts.names().keys() & {
            "roi_head",
            "rpn_box_loss",
            "sampler",
            "proposal_layer",
            "proposal_target_layer",
        }:
            raise UserError(f"RetinaNet has no {' or '.join(sorted(unused))}. Leave that out of the parts.")
        towers = Towers(channels, config.retinanet.depth, shapes, num_classes, _prior(config), weights)
        model = RetinaNet(towers, config.proposal.pre_nms_test, **shared)
    else:
        model = FasterRCNN(
            RpnHead(channels, config.rpn.channels or channels, shapes, _prior(config), weights),
            parts.proposal_layer or from_sections(ProposalLayer, config.proposal),
            _roi_head(config, source, backbone, channels, num_classes, parts),
            config.rpn.sampled_backward and not config.matches_freely and parts.matching is None,
            **shared,
        )
    _set_up_norms(model, config, channels, own_backbone=parts.backbone is not None)
    use_fast_convs(model)
    return model.to(memory_format=torch.channels_last).train()


def from_sections(kind: Callable[..., T], *sections: Section, **given: Any) -> T:
    """A dataclass whose fields are named as the sections' keys are."""
    values = {key: value for section in sections for key, value in section} | given
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in values.items() if key in names})


def anchor_target_layer(config: Section) -> AnchorTargetLayer:
    return from_sections(AnchorTargetLayer, config, allow_low_quality_matches=dict(config)["promote_best"])


def free_anchor_matching(config: Config) -> FreeAnchorMatching:
    layer = from_sections(AnchorBagLayer, config.anchor_target, config.free_anchor)
    return from_sections(FreeAnchorMatching, config.free_anchor, bag_layer=layer)


def output_layers(config: Config) -> dict[str, OutputRows]:
    """The layers that depend on the anchors or the classes, by name."""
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
    """The backbone, the pyramid, and the width of its maps."""
    settings, strides = config.model, sorted({*config.anchors.strides, *_roi_strides(config)})
    if not settings.fpn and len(strides) > 1:
        raise UserError("model.fpn: false gives one feature map. Set anchors.strides to one, such as [16].")
    body = source.feature_extractor(None if settings.fpn else strides[0]) if own is None else deepcopy(own)
    frozen = settings.frozen_stages if settings.pretrained and own is None else settings.frozen_stages or 0
    backbone = Backbone(body, settings.fpn, frozen, min(16, strides[0]) if settings.normalise else None)
    if settings.fpn:
        width = settings.fpn_channels
        return (
            backbone,
            FeaturePyramid(backbone.channels, strides, width, settings.fpn_top),
            width,
        )
    if strides[0] not in backbone.channels:
        raise UserError(
            f"anchors.strides: the backbone has maps at {list(backbone.channels)}, not at {strides[0]}."
        )
    return backbone, OneLevel(strides[0]), backbone.channels[strides[0]]


def _roi_strides(config: Config) -> list[int]:
    if config.roi_head.strides is not None and config.model.detector != "retinanet":
        return sorted(set(config.roi_head.strides))
    anchor_strides = config.anchors.strides
    return [stride for stride in anchor_strides if stride <= 32] or [anchor_strides[0]]


def _prior(config: Config) -> float:
    """The score that every anchor starts at."""
    if config.matches_freely:
        return config.free_anchor.prior
    if config.model.detector == "retinanet":
        return config.retinanet.prior
    return 0.01 if config.anchor_target.matching == "nearest" else 0.5


def _matching(config: Config, parts: Parts) -> Matching:
    one_stage, kind = config.model.detector == "retinanet", config.anchor_target.matching
    box_loss = parts.box_loss if one_stage else parts.rpn_box_loss
    if kind == "free_anchor":
        if box_loss or parts.anchor_target_layer:
            raise UserError(
                "FreeAnchor takes no box loss or anchor target layer. Set anchor_target.matching=iou."
            )
        return free_anchor_matching(config)
    if kind == "nearest" and not one_stage and parts.anchor_target_layer is None:
        nearest = from_sections(NearestAnchorTargetLayer, config.anchor_target)
        return NearestMatching(nearest, box_loss or giou_loss)
    layer = parts.anchor_target_layer or anchor_target_layer(config.anchor_target)
    if one_stage:
        focal = config.retinanet
        return FocalMatching(layer, box_loss or SmoothL1(focal.box_beta), focal.alpha, focal.gamma)
    return SampledMatching(layer, box_loss or SmoothL1(config.rpn.box_beta))


def _roi_head(
    config: Config, source: TimmModel, backbone: Backbone, channels: int, num_classes: int, parts: Parts
) -> RoIHead:
    settings, strides = config.roi_head, _roi_strides(config)
    sampler = parts.sampler or (sample_by_object if config.proposal_target.by_object else sample_randomly)
    layer = parts.proposal_target_layer or from_sections(
        ProposalTargetLayer, config.proposal_target, sampler=sampler
    )
    trunk, width = _trunk(config, source, channels)
    arguments: dict[str, Any] = {
        "pooler": Pooler(strides, settings.pool_size, settings.sampling_ratio, settings.aligned),
        "trunk": trunk,
        "width": width,
        "num_classes": num_classes,
        "proposal_target_layer": layer,
        "box_loss": parts.box_loss or SmoothL1(settings.box_beta),
        "box_weights": settings.box_weights,
        "shared_box": settings.shared_box,
        "iou_targets": settings.iou_targets,
        "objectness_weight": config.detection.objectness_weight,
        "classify_backbone": BackboneClassifier(backbone.channels, num_classes)
        if settings.backbone_logits
        else None,
    }
    head = CascadeHead(settings.cascade, **arguments) if settings.cascade else BoxHead(**arguments)
    if isinstance(parts.roi_head, nn.Module):
        return deepcopy(parts.roi_head)  # type: ignore[return-value]
    return parts.roi_head(HeadInputs(head, channels, strides, num_classes)) if parts.roi_head else head


def _trunk(config: Config, source: TimmModel, channels: int) -> tuple[nn.Module, int]:
    """The RoI head's trunk, and the width of its output."""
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
    """Freeze and fold the pretrained BatchNorms. A caller's own are frozen only on request."""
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
