"""Building each stage from the config.

To use a configured stage with one field changed, copy it with `dataclasses.replace`:

    >>> from dataclasses import replace
    >>> from frcnn.config import load_config
    >>> layer = replace(build_proposal_layer(load_config("custom")), nms_iou=0.6)
    >>> layer.nms_iou, layer.post_nms_test
    (0.6, 300)
"""

from frcnn.config import Config
from frcnn.config.stages import AnchorTarget
from frcnn.models.free_anchor import FreeAnchorMatching
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import ProposalLayer
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.stages.sampling import sample_by_object, sample_randomly
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder


def build_proposal_layer(config: Config) -> ProposalLayer:
    """Return the proposal layer that `config.proposal` describes."""
    return ProposalLayer(**config.proposal.model_dump())


def build_anchor_target_layer(config: Config) -> AnchorTargetLayer | NearestAnchorTargetLayer:
    """Return the anchor target layer that `config.anchor_target` describes. RetinaNet matches by IoU."""
    section = config.anchor_target
    if section.matching != "nearest" or config.model.detector == "retinanet":
        return build_iou_anchor_target_layer(section)
    return NearestAnchorTargetLayer(
        **section.model_dump(exclude={"matching", "positive_iou", "negative_iou", "promote_best"})
    )


def build_iou_anchor_target_layer(section: AnchorTarget) -> AnchorTargetLayer:
    """Return the anchor target layer that matches by IoU, whatever `section.matching` says."""
    settings = section.model_dump(exclude={"matching", "nearest", "promote_best"})
    return AnchorTargetLayer(**settings, allow_low_quality_matches=section.promote_best)


def build_proposal_target_layer(config: Config) -> ProposalTargetLayer:
    """Return the proposal target layer that `config.proposal_target` describes."""
    section = config.proposal_target
    sampler = sample_by_object if section.by_object else sample_randomly
    return ProposalTargetLayer(**section.model_dump(exclude={"by_object"}), sampler=sampler)


def build_detection_layer(config: Config) -> DetectionLayer:
    """Return the detection layer that `config.detection` describes."""
    # The RoI head applies the objectness weight, and the predictor applies the class thresholds.
    return DetectionLayer(**config.detection.model_dump(exclude={"objectness_weight", "class_thresholds"}))


def build_free_anchor_matching(config: Config, box_coder: BoxCoder = ANCHOR_CODER) -> FreeAnchorMatching:
    """Return FreeAnchor's loss and its layer of anchor bags, as `config.free_anchor` describes them."""
    section = config.free_anchor
    layer = AnchorBagLayer(
        bag_size=section.bag_size,
        match_iou=section.match_iou,
        box_weights=section.box_weights,
        border=config.anchor_target.border,
        ignore_overlap=config.anchor_target.ignore_overlap,
        box_coder=box_coder,
    )
    return FreeAnchorMatching(layer, section.alpha, section.gamma, section.box_loss_weight, section.box_beta)
