"""Faster R-CNN (Ren et al., 2015): a region proposal network (RPN), and a head that classifies its RoIs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.models.branch import branch_predictions
from frcnn.models.detector import Detector
from frcnn.models.losses import Losses, nan_unless_finite
from frcnn.models.matching import Dense
from frcnn.models.pooling import Features
from frcnn.models.roi_head import RoIHead
from frcnn.models.rpn_head import RpnHead
from frcnn.ops.table import make_table
from frcnn.stages.proposal import ProposalStage
from frcnn.stages.trace import Trace
from frcnn.structures.batch import Batch


class FasterRCNN(Detector):
    def __init__(
        self,
        rpn_head: RpnHead,
        proposal_layer: ProposalStage,
        roi_head: RoIHead,
        sampled_backward: bool,
        **detector: Any,
    ) -> None:
        """With `sampled_backward`, the RPN is differentiated only at the sampled anchors, by `Dense.at`."""
        super().__init__(**detector)
        self.rpn_head, self.proposal_layer, self.roi_head = rpn_head, proposal_layer, roi_head
        self.sampled_backward = sampled_backward

    def losses(self, batch: Batch, num_objects: Tensor) -> Losses:
        backbone_maps = self.backbone(batch.images, batch.sizes)
        maps, grid = self.pyramid(backbone_maps)
        table = make_table(maps)

        # The RPN predicts at every anchor, and the proposal layer keeps the best boxes.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.sampled_backward):
            dense = self.at_anchors(maps, grid)
        if self.sampled_backward:
            dense = dense._replace(recompute=partial(self.rpn_head.at, table, grid))
        proposals = self.proposal_layer(dense.logits[..., 0], dense.deltas, grid, batch.sizes, training=True)

        # The matching's anchor target layer picks the anchors that the RPN learns from.
        rpn = self.matching(dense, batch, num_objects)
        rpn_terms = nan_unless_finite(rpn.terms, dense.logits, dense.deltas)

        # The head's proposal target layer picks the RoIs that the head learns from.
        head = self.roi_head.losses(Features(table, backbone_maps), proposals, batch)

        return Losses(
            {f"rpn_{name}": loss for name, loss in rpn_terms.items()} | head.terms,
            {"proposal": proposals.stats} | rpn.stats | head.stats,
            rpn.gt_matched | head.gt_matched,
        )

    @torch.no_grad()
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        backbone_maps = self.backbone(images, image_sizes)
        maps, grid = self.pyramid(backbone_maps)
        dense = self.at_anchors(maps, grid)
        proposals = self.proposal_layer(dense.logits[..., 0], dense.deltas, grid, image_sizes, training=False)
        features = Features(make_table(maps), backbone_maps)
        candidates = self.roi_head.detect(features, proposals, image_sizes)
        filtered = self.detection_layer(candidates.detections, image_sizes)
        detections = branch_predictions(self.roi_head, features, filtered.detections, image_sizes)
        first = {"anchors": dense.anchors_and_boxes(image_sizes, self.anchor_coder)} if from_anchors else {}
        steps = {**first, **proposals.steps, **candidates.steps}
        return Trace(steps, candidates.origins, filtered._replace(detections=detections))

    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        logits, deltas = self.rpn_head(maps, grid)
        return Dense(grid, logits[..., None], deltas)
