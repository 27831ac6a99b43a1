"""A cascade (Cai and Vasconcelos, 2018) with one set of weights: the head runs again on its refined boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frcnn.models.pooling import Features
from frcnn.models.roi_head import BoxHead, Candidates
from frcnn.ops.top_k import compact
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetLayer, RoiTargets
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances


class CascadeHead(BoxHead):
    """A `BoxHead` that makes several passes.

    Args:
        ious: Each value adds a pass, in which a RoI with at least that IoU is foreground.
        labeller: The layer that labels the RoIs of those passes.
        min_score: At inference, a RoI is dropped if none of its scores in the first pass is above this value.
    """

    def __init__(
        self, ious: Sequence[float], labeller: ProposalTargetLayer, min_score: float = 0, **box_head: Any
    ) -> None:
        super().__init__(**box_head)
        self.ious, self.labeller, self.min_score = ious, labeller, min_score

    def box_losses(self, features: Features, targets: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """Return each loss as its mean over the passes."""
        rois, sampled = targets.rois, targets.valid
        logits, deltas = self(features, rois)
        passes = [self.loss_terms(logits, deltas, self.with_target_boxes(targets, batch.gt))]
        for iou in self.ious:
            rois = self._next_rois(rois, logits, deltas, batch.sizes)
            targets = self.labeller.label(self.upright(rois), sampled, batch.gt, iou)._replace(rois=rois)
            logits, deltas = self(features, rois)
            passes.append(self.loss_terms(logits, deltas, self.with_target_boxes(targets, batch.gt)))
        return {name: torch.stack([each[name] for each in passes]).mean() for name in passes[0]}

    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        """Return the boxes of the last pass, with the class probabilities averaged over all passes."""
        logits, deltas = self(features, proposals.boxes)
        steps = {}
        if self.ious and self.min_score:
            promising = self.scores(logits.softmax(-1), proposals).amax(-1) > self.min_score
            index, valid = compact(promising & proposals.valid)
            proposals, logits = proposals.take(index, valid), boxes.take(logits, index)
            deltas = boxes.take(deltas.flatten(2), index).unflatten(2, deltas.shape[2:])
            steps["cascade_min_score"] = Survivors(proposals.boxes, valid)
        rois, total = proposals.boxes, logits.softmax(-1)
        for _ in self.ious:
            rois = self._next_rois(rois, logits, deltas, image_sizes)
            logits, deltas = self(features, rois)
            total = total + logits.softmax(-1)
        scores = self.scores(total / (1 + len(self.ious)), proposals)
        return self.candidates(proposals, self.refine(rois, deltas), scores)._replace(steps=steps)

    def _next_rois(self, rois: Tensor, logits: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
        """Return the refined box of each RoI's most likely class, without a gradient."""
        own = self.deltas_of(logits[..., 1:].argmax(-1), deltas.detach())
        return self.clip(self.box_coder.decode(own, rois), image_sizes)

    # A head whose boxes are not upright overrides the following methods, and `paired_iou`.

    def with_target_boxes(self, targets: RoiTargets, gt: PaddedInstances) -> RoiTargets:
        """Return the `targets` with the kind of ground-truth box that this head predicts."""
        return targets

    def upright(self, rois: Tensor) -> Tensor:
        """Return the upright box around each refined RoI."""
        return rois

    def clip(self, rois: Tensor, image_sizes: Tensor) -> Tensor:
        """Return the refined RoIs as the next pass should pool from them."""
        return boxes.clip(rois, image_sizes)

    def candidates(self, proposals: Proposals, refined: Tensor, scores: Tensor) -> Candidates:
        """Return the input of the detection layer, from the boxes and scores of the last pass."""
        return Candidates.of(proposals, refined, scores)
