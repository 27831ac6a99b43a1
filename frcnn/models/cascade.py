"""A cascade (Cai and Vasconcelos, 2018) with one set of weights: the head runs again on its refined boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frcnn.models.pooling import Features
from frcnn.models.roi_head import BoxHead, Candidates
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetLayer, RoiTargets
from frcnn.structures import boxes
from frcnn.structures.batch import Batch


class CascadeHead(BoxHead):
    def __init__(self, ious: Sequence[float], labeller: ProposalTargetLayer, **box_head: Any) -> None:
        """Each of `ious` adds a pass, in which `labeller` makes a RoI with at least that IoU foreground."""
        super().__init__(**box_head)
        self.ious, self.labeller = ious, labeller

    def box_losses(self, features: Features, targets: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """Return each loss as its mean over the passes."""
        logits, deltas = self(features, targets.rois)
        passes, sampled = [self.loss_terms(logits, deltas, targets)], targets.valid
        for iou in self.ious:
            rois = self._next_rois(targets.rois, logits, deltas, batch.sizes)
            targets = self.labeller.label(rois, sampled, batch.gt, iou)
            logits, deltas = self(features, rois)
            passes.append(self.loss_terms(logits, deltas, targets))
        return {name: torch.stack([each[name] for each in passes]).mean() for name in passes[0]}

    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        """Return the boxes of the last pass, with the class probabilities averaged over all passes."""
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
        """Return the refined box of each RoI's most likely class, without a gradient."""
        own = self.deltas_of(logits[..., 1:].argmax(-1), deltas.detach())
        return boxes.clip(self.box_coder.decode(own, rois), image_sizes)
