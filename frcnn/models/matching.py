"""The losses of the head that predicts at the anchors: the RPN, or RetinaNet's towers.

A matching chooses the anchors that this head learns from, and computes the loss on them. FreeAnchor's
matching is in free_anchor.py. Shapes: B images, N anchors, K scores for each anchor, S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.models.losses import BoxLoss, Losses, Regression, average, giou_loss
from frcnn.stages.anchor_target import AnchorTargetLayer, AnchorTargets, AnchorTargetStage
from frcnn.stages.proposal import predicted_boxes
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes
from frcnn.structures.batch import Batch
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder


class Dense(NamedTuple):
    """The prediction at every anchor."""

    grid: AnchorGrid
    logits: Tensor  # [B, N, K]
    deltas: Tensor  # [B, N, 4] unweighted
    # If `logits` and `deltas` have no gradient, this function recomputes some of them with a gradient.
    recompute: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def at(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objectness logits `[B, S]` and deltas `[B, S, 4]` at `index`, with their gradient."""
        if self.recompute is not None:
            return self.recompute(index)
        return self.logits[..., 0].gather(1, index), boxes.take(self.deltas, index)

    def anchors_and_boxes(self, image_sizes: Tensor, box_coder: BoxCoder) -> Survivors:
        """Return all the anchors, followed by the box that is predicted from each."""
        moved = predicted_boxes(self.deltas, self.grid.boxes, image_sizes, box_coder)
        both = torch.cat([self.grid.boxes.expand_as(moved), moved], 1)
        return Survivors(both, self.grid.over_image(image_sizes).repeat(1, 2))


class Matching(Protocol):
    """Any function that returns the losses of the predictions at the anchors.

    `Detector.forward` explains `num_objects`.
    """

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses: ...


@dataclass(frozen=True)
class SampledMatching:
    """The RPN's losses on the anchors that an anchor target layer samples.

    A layer that gives every object the same number of positives gets the quality losses. Any other layer
    gets the paper's losses.
    """

    anchor_target_layer: AnchorTargetStage
    box_loss: BoxLoss  # for the paper's losses
    quality_box_loss: BoxLoss = giou_loss
    box_coder: BoxCoder = ANCHOR_CODER

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        grid = dense.grid._replace(objectness=dense.logits[..., 0].detach())
        targets = self.anchor_target_layer(grid, batch.gt, batch.sizes, batch.seeds)
        logits, deltas = dense.at(targets.indices)
        anchors = boxes.take(grid.boxes, targets.indices)
        regression = Regression(deltas, anchors, targets.gt_boxes, self.box_coder).only(targets.positive)
        if targets.positives_per_object is None:
            terms = self._paper_losses(logits.float(), regression, targets)
        else:
            num_positives = targets.positives_per_object * num_objects
            terms = self._quality_losses(logits.float(), regression, targets, num_positives)
        return Losses(terms, {"anchor_target": targets.stats}, targets.gt_matched)

    def _paper_losses(
        self, logits: Tensor, regression: Regression, targets: AnchorTargets
    ) -> dict[str, Tensor]:
        """Return the log loss of object against background, and the box loss of the positive anchors."""
        objectness = F.binary_cross_entropy_with_logits(logits, targets.positive.float(), reduction="none")
        return {
            "objectness": average(objectness, targets.valid),
            "box": average(self.box_loss(regression) * targets.positive, targets.valid),
        }

    def _quality_losses(
        self, logits: Tensor, regression: Regression, targets: AnchorTargets, num_positives: Tensor
    ) -> dict[str, Tensor]:
        """Return the quality focal loss (Li et al., 2020), and the box loss of the positive anchors.

        The objectness learns the IoU of the predicted box, which makes it useful as a score. This loss is
        nearly 0 on an easy negative, so a sample of the hardest negatives gives nearly the whole sum.
        """
        quality = boxes.paired_iou(regression.boxes.detach(), regression.gt_boxes) * targets.positive
        objectness = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        objectness = objectness * (logits.sigmoid() - quality) ** 2

        # If only half of the positives were sampled, each sampled one counts twice.
        share = (targets.stats["positive"] / targets.stats["sampled_positive"].clamp(min=1))[:, None]
        weights = torch.where(targets.positive, share, targets.valid) / num_positives
        return {
            "objectness": (objectness * weights).sum(),
            "box": (self.quality_box_loss(regression) * weights * targets.positive).sum(),
        }


@dataclass(frozen=True)
class FocalMatching:
    """RetinaNet's losses on all positive and negative anchors. The focal loss down-weights the easy ones."""

    anchor_target_layer: AnchorTargetLayer
    box_loss: BoxLoss
    alpha: float
    gamma: float
    box_coder: BoxCoder = ANCHOR_CODER

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        gt, anchors = batch.gt, self.anchor_target_layer.label(dense.grid, batch.gt, batch.sizes)
        index, positive, negative = anchors.match.object_index, anchors.match.positive, anchors.match.negative
        classes = torch.arange(dense.logits.shape[-1], device=index.device)
        wanted = (gt.labels.gather(1, index)[..., None] == classes) & positive[..., None]
        wrong = torch.where(wanted, -dense.logits, dense.logits).float()  # the logit of the wrong answer
        balance = torch.where(wanted, self.alpha, 1 - self.alpha)
        focal = (balance * (self.gamma * F.logsigmoid(wrong)).exp() * F.softplus(wrong)).sum(-1)
        regression = Regression(dense.deltas, dense.grid.boxes, boxes.take(gt.boxes, index), self.box_coder)
        terms = {
            "class": ((focal * (positive | negative)).sum(1) / positive.sum(1).clamp(min=1)).mean(),
            "box": average(self.box_loss(regression.only(positive)), positive),
        }
        return Losses(terms, {"anchor_target": anchors.stats}, anchors.gt_matched)
