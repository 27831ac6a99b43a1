"""Cascade R-CNN (Cai and Vasconcelos, 2018): each head refines the boxes of the one before."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from frcnn import boxes
from frcnn.models.losses import Losses
from frcnn.models.roi_head import BoxHead, Candidates, RoIHead
from frcnn.ops.table import FeatureTable
from frcnn.stages.proposal import Proposals
from frcnn.tensors import Batch


class CascadeHead(RoIHead):
    def __init__(self, heads: Sequence[BoxHead], ious: Sequence[float]) -> None:
        super().__init__()
        self.heads, self.ious = nn.ModuleList(heads), ious

    def losses(self, table: FeatureTable, proposals: Proposals, batch: Batch) -> Losses:
        head = self.heads[0]
        layer = head.proposal_target_layer
        targets, served, stats = layer(proposals, batch.gt, batch.seeds)
        logits, deltas = head(table, targets.rois)
        terms, valid = [head.loss_terms(logits, deltas, targets)], targets.valid
        for number, iou in enumerate(self.ious, 1):
            rois = boxes.clip(head.refine(targets.rois, deltas.detach())[:, :, 0], batch.sizes)
            targets = replace(layer, positive_iou=iou, negative_iou=iou).label(rois, valid, batch.gt)
            head = self.heads[number % len(self.heads)]
            logits, deltas = head(table, rois)
            terms.append(head.loss_terms(logits, deltas, targets))
        means = {name: torch.stack([each[name] for each in terms]).mean() for name in terms[0]}
        return Losses(means, {"proposal_target": stats}, served)

    def detect(self, table: FeatureTable, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        rois, probabilities = proposals.boxes, []
        for number in range(1 + len(self.ious)):
            head = self.heads[number % len(self.heads)]
            logits, deltas = head(table, rois)
            rois = boxes.clip(head.refine(rois, deltas)[:, :, 0], image_sizes)
            probabilities.append(logits.softmax(-1))
        return Candidates.of(
            proposals, rois[:, :, None], head.scores(torch.stack(probabilities).mean(0), proposals)
        )
