"""A cascade (Cai and Vasconcelos, 2018) with one set of weights: the head looks again at its own boxes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frcnn.models.losses import Losses
from frcnn.models.roi_head import BoxHead, Candidates, Features
from frcnn.stages.proposal import Proposals
from frcnn.structures import boxes
from frcnn.structures.batch import Batch


class CascadeHead(BoxHead):
    def __init__(self, ious: Sequence[float], **box_head: Any) -> None:
        """Each of `ious` adds a pass, in which a RoI is foreground from that IoU."""
        super().__init__(**box_head)
        self.ious = ious

    def losses(self, features: Features, proposals: Proposals, batch: Batch) -> Losses:
        targets, gt_matched, stats = self.proposal_target_layer(proposals, batch.gt, batch.seeds)
        logits, deltas = self(features, targets.rois)
        passes, sampled = [self.loss_terms(logits, deltas, targets)], targets.valid
        for iou in self.ious:
            rois = self._next_rois(targets.rois, logits, deltas, batch.sizes)
            stricter = replace(self.proposal_target_layer, positive_iou=iou, negative_iou=iou)
            targets = stricter.label(rois, sampled, batch.gt)
            logits, deltas = self(features, rois)
            passes.append(self.loss_terms(logits, deltas, targets))
        terms = {name: torch.stack([each[name] for each in passes]).mean() for name in passes[0]}
        return Losses(terms, {"proposal_target": stats}, gt_matched)

    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        """The boxes are the last pass's, and the probabilities the mean of all passes'."""
        rois = proposals.boxes
        logits, deltas = self(features, rois)
        total = logits.softmax(-1)
        for _ in self.ious:
            rois = self._next_rois(rois, logits, deltas, image_sizes)
            logits, deltas = self(features, rois)
            total = total + logits.softmax(-1)
        scores = self.scores(total / (1 + len(self.ious)), proposals)
        return Candidates.of(proposals, self.refine(rois, deltas), scores)

    def _next_rois(self, rois: Tensor, logits: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
        """The box of each RoI's likeliest class. No gradient flows from one pass to the one before."""
        own = self.deltas_of(logits[..., 1:].argmax(-1), deltas.detach())
        return boxes.clip(boxes.decode(own, rois, self.box_weights), image_sizes)
