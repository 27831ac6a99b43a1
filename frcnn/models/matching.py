"""Ways to train the head that predicts at the anchors: which anchors it learns from, and by which loss.

FreeAnchor's is in free_anchor.py. B images, N anchors, K scores for each anchor, S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.models.losses import BoxLoss, Losses, Regression, average
from frcnn.stages.anchor_target import AnchorTargetLayer, AnchorTargets
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import ANCHOR_BOX_WEIGHTS, predicted_boxes
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes
from frcnn.structures.batch import Batch


class Dense(NamedTuple):
    """The prediction at every anchor."""

    grid: AnchorGrid
    logits: Tensor  # [B, N, K]
    deltas: Tensor  # [B, N, 4] unweighted
    recompute: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # given where the two have no gradient

    def at(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness logits `[B, S]` and deltas `[B, S, 4]` at the anchors `index`, with their gradient."""
        if self.recompute is not None:
            return self.recompute(index)
        return self.logits[..., 0].gather(1, index), boxes.take(self.deltas, index)

    def anchors_and_boxes(self, image_sizes: Tensor) -> Survivors:
        """Every anchor, as it lies and as the network moves it."""
        moved = predicted_boxes(self.deltas, self.grid.boxes, image_sizes)
        both = torch.cat([self.grid.boxes.expand_as(moved), moved], 1)
        return Survivors(both, self.grid.over_image(image_sizes).repeat(1, 2))


class Matching(Protocol):
    """`num_objects` is as in `Detector.forward`."""

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses: ...


@dataclass(frozen=True)
class SampledMatching:
    """The paper's RPN loss, on the anchors that the anchor target layer samples."""

    anchor_target_layer: AnchorTargetLayer
    box_loss: BoxLoss

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        targets = self.anchor_target_layer(dense.grid, batch.gt, batch.sizes, batch.seeds)
        logits, regression = _at_samples(dense, targets)
        objectness = F.binary_cross_entropy_with_logits(logits, targets.positive.float(), reduction="none")
        terms = {
            "objectness": average(objectness, targets.valid),
            "box": average(self.box_loss(regression) * targets.positive, targets.valid),
        }
        return Losses(terms, {"anchor_target": targets.stats}, targets.gt_matched)


@dataclass(frozen=True)
class NearestMatching:
    """Objectness learns its box's IoU by the quality focal loss (Li et al., 2020), so it is a usable score.

    That loss is nearly 0 on an easy negative, so the hardest ones stand for them all.
    """

    anchor_target_layer: NearestAnchorTargetLayer
    box_loss: BoxLoss

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        layer = self.anchor_target_layer
        targets = layer(dense.grid, dense.logits[..., 0].detach(), batch.gt, batch.sizes, batch.seeds)
        logits, regression = _at_samples(dense, targets)
        quality = boxes.paired_iou(regression.boxes.detach(), regression.gt_boxes) * targets.positive
        objectness = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        objectness = objectness * (logits.sigmoid() - quality) ** 2

        # A sampled positive stands for those that did not fit, too.
        share = (targets.stats["positive"] / targets.stats["sampled_positive"].clamp(min=1))[:, None]
        weights = torch.where(targets.positive, share, targets.valid) / (layer.nearest * num_objects)
        terms = {
            "objectness": (objectness * weights).sum(),
            "box": (self.box_loss(regression) * weights * targets.positive).sum(),
        }
        return Losses(terms, {"anchor_target": targets.stats}, targets.gt_matched)


@dataclass(frozen=True)
class FocalMatching:
    """RetinaNet's loss, on every positive and negative anchor. It makes light of the many easy ones."""

    anchor_target_layer: AnchorTargetLayer
    box_loss: BoxLoss
    alpha: float = 0.25
    gamma: float = 2.0

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        gt, anchors = batch.gt, self.anchor_target_layer.label(dense.grid, batch.gt, batch.sizes)
        index, positive, negative = anchors.match.object_index, anchors.match.positive, anchors.match.negative
        classes = torch.arange(dense.logits.shape[-1], device=index.device)
        wanted = (gt.labels.gather(1, index)[..., None] == classes) & positive[..., None]
        wrong = torch.where(wanted, -dense.logits, dense.logits).float()  # the logit of the wrong answer
        balance = torch.where(wanted, self.alpha, 1 - self.alpha)
        focal = (balance * (self.gamma * F.logsigmoid(wrong)).exp() * F.softplus(wrong)).sum(-1)
        regression = Regression(
            dense.deltas, dense.grid.boxes, boxes.take(gt.boxes, index), ANCHOR_BOX_WEIGHTS
        )
        terms = {
            "class": ((focal * (positive | negative)).sum(1) / positive.sum(1).clamp(min=1)).mean(),
            "box": average(self.box_loss(regression.only(positive)), positive),
        }
        return Losses(terms, {"anchor_target": anchors.stats}, anchors.gt_matched)


def _at_samples(dense: Dense, targets: AnchorTargets) -> tuple[Tensor, Regression]:
    logits, deltas = dense.at(targets.indices)
    anchors = boxes.take(dense.grid.boxes, targets.indices)
    return logits.float(), Regression(deltas, anchors, targets.gt_boxes, ANCHOR_BOX_WEIGHTS).only(
        targets.positive
    )
