"""Faster R-CNN: the networks, joined by the three stages."""

import torch
from torch import Tensor, nn

from frcnn import boxes
from frcnn.anchors.grid import AnchorGrid
from frcnn.config import Config
from frcnn.models.detector import Dense, Detector, Losses, OutputRows
from frcnn.models.free_anchor import free_anchor_losses
from frcnn.models.losses import roi_losses, rpn_losses
from frcnn.models.roi_head import BoxHead, make_trunk
from frcnn.models.rpn_head import RpnHead
from frcnn.ops.table import FeatureTable, make_table
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.proposal import ProposalLayer
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.stages.trace import Trace
from frcnn.tensors import Batch, Detections


class FasterRCNN(Detector):
    def __init__(self, config: Config, classes: int, load_pretrained: bool = True) -> None:
        roi_strides = _roi_strides(config)
        super().__init__(config, classes, {*config.anchors.strides, *roi_strides}, load_pretrained)
        channels, bins = self.channels, config.roi_head.pool_size
        self.rpn_head = RpnHead(
            channels,
            config.rpn.channels or channels,
            config.anchors.most_shapes(),
            prior=config.free_anchor.prior if config.matches_freely else 0.5,
            units=config.anchor_delta_weights,
        )
        trunk, width = make_trunk(config.roi_head, config.model, roi_strides, channels, load_pretrained)
        self.roi_head = BoxHead(config.roi_head, roi_strides, trunk, width, classes)

        self.proposal_layer = ProposalLayer(config.proposal)
        self.anchor_target_layer = AnchorTargetLayer(config.anchor_target)
        self.anchor_bag_layer = AnchorBagLayer(config.free_anchor, config.anchor_target)
        self.proposal_target_layer = ProposalTargetLayer(config.proposal_target, config.roi_head.box_weights)
        self._finish(lambda: [trunk(torch.zeros(1, bins, bins, channels, requires_grad=True))])

    def forward(self, batch: Batch, objects: Tensor | None = None) -> Losses:
        config = self.config
        maps, grid = self.features(batch.images, batch.sizes)
        table = make_table(maps)

        # The RPN predicts at every anchor, and the proposal layer keeps the best boxes.
        everywhere = config.matches_freely or not config.rpn.sampled_backward
        with torch.set_grad_enabled(torch.is_grad_enabled() and everywhere):
            dense = self.at_anchors(maps, grid)
        proposals = self.proposal_layer(dense.logits[..., 0], dense.deltas, grid, batch.sizes, training=True)

        # The anchor target layer picks the anchors that the RPN learns from. FreeAnchor lets it choose.
        if config.matches_freely:
            bags = self.anchor_bag_layer(grid, dense.deltas, batch.gt, batch.sizes, classes=1)
            rpn = free_anchor_losses(dense, bags, objects, config.free_anchor)
        else:
            rpn = self._losses_at_samples(dense, table, batch)

        # The proposal target layer picks the RoIs that the head learns from.
        rois = self.proposal_target_layer(proposals, batch.gt, batch.seeds)
        logits, deltas = self.roi_head(table, rois.rois)

        return Losses(
            {f"rpn_{name}": loss for name, loss in rpn.terms.items()}
            | roi_losses(logits, deltas, rois, config.roi_head.box_beta),
            {"proposal": proposals.stats, **rpn.stats, "proposal_target": rois.stats},
            rpn.served | {"sampled_for_the_head": rois.sampled > 0},
        )

    def _losses_at_samples(self, dense: Dense, table: FeatureTable, batch: Batch) -> Losses:
        anchors = self.anchor_target_layer(dense.grid, batch.gt, batch.sizes, batch.seeds)
        if self.config.rpn.sampled_backward:
            torch.clear_autocast_cache()  # in older PyTorch it holds the weights as cast without a gradient
            logits, deltas = self.rpn_head.at(table, dense.grid, anchors.indices)
        else:
            logits = dense.logits[..., 0].gather(1, anchors.indices)
            deltas = boxes.take(dense.deltas, anchors.indices)
        return Losses(
            rpn_losses(logits, deltas, anchors, self.config.rpn.box_beta),
            {"anchor_target": anchors.stats},
            anchors.served,
        )

    @torch.no_grad()
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        maps, grid = self.features(images, image_sizes)
        dense = self.at_anchors(maps, grid)
        proposals = self.proposal_layer(dense.logits[..., 0], dense.deltas, grid, image_sizes, training=False)
        logits, deltas = self.roi_head(make_table(maps), proposals.boxes)

        origins = proposals.boxes[:, :, None].expand_as(deltas)
        refined = boxes.decode(deltas, origins, self.config.roi_head.box_weights)
        candidates = Detections.for_each_class(refined, logits.softmax(-1)[..., 1:], proposals.valid)
        first = {"anchors": dense.within_reach(image_sizes)} if from_anchors else {}
        return Trace(
            first | proposals.steps, origins.flatten(1, 2), self.detection_layer(candidates, image_sizes)
        )

    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        logits, deltas = self.rpn_head(maps, grid)
        return Dense(grid, logits[..., None], deltas)

    def dense_parts(self) -> list[nn.Module]:
        return [self.backbone, self.fpn, self.rpn_head, self.roi_head.trunk]

    @staticmethod
    def output_layers(config: Config) -> dict[str, OutputRows]:
        head = config.roi_head
        return {
            "rpn_head.predict": OutputRows(True, False, (1.0, *config.anchor_delta_weights)),
            "roi_head.classify": OutputRows(False, True, background=True),
            "roi_head.regress": OutputRows(False, not head.shared_box, head.box_weights),
        }


def _roi_strides(config: Config) -> list[int]:
    if config.roi_head.strides is not None:
        return sorted(set(config.roi_head.strides))
    anchor_strides = config.anchors.strides
    return [stride for stride in anchor_strides if stride <= 32] or [anchor_strides[0]]
