"""The box losses, and the helpers that all losses share.

Shapes: B images, S samples in each image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures import boxes
from frcnn.structures.batch import constant
from frcnn.structures.box_coder import BoxCoder


class Losses(NamedTuple):
    """The result of a training pass."""

    terms: dict[str, Tensor]  # scalars, whose sum is minimised
    stats: dict[str, dict[str, Tensor]]  # for each stage, counts [B] of the boxes that it took and kept
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that the stages matched and sampled


class Regression(NamedTuple):
    """Predicted deltas, with the boxes that they start from and should reach.

    All are `[B, S, 4]` for upright boxes. A rotated box has its angle as a fifth number, and seven deltas.
    """

    deltas: Tensor
    references: Tensor  # anchors or RoIs
    gt_boxes: Tensor
    box_coder: BoxCoder

    @property
    def boxes(self) -> Tensor:
        """The predicted boxes."""
        return self.box_coder.decode(self.deltas, self.references)

    @property
    def gt_deltas(self) -> Tensor:
        """The deltas that would give the ground-truth boxes."""
        return self.box_coder.encode(self.gt_boxes, self.references)

    def only(self, positive: Tensor) -> Self:
        """Return a copy in which each sample that is not `positive` is a 1×1 box, whose loss is finite."""
        unit, keep = constant((0, 0, 1, 1, 0), positive.device, torch.float32), positive[..., None]
        return self._replace(
            references=torch.where(keep, self.references, unit[: self.references.shape[-1]]),
            gt_boxes=torch.where(keep, self.gt_boxes, unit[: self.gt_boxes.shape[-1]]),
        )


BoxLoss = Callable[[Regression], Tensor]  # returns the loss of each sample, [B, S]


@dataclass(frozen=True)
class SmoothL1:
    """Fast R-CNN's box loss on the deltas. It is quadratic for errors below `beta`, and linear above."""

    beta: float

    def __call__(self, regression: Regression) -> Tensor:
        deltas, gt_deltas = regression.deltas.float(), regression.gt_deltas
        return F.smooth_l1_loss(deltas, gt_deltas, beta=self.beta, reduction="none").sum(-1)


def giou_loss(regression: Regression) -> Tensor:
    """Return 1 minus the generalised IoU (Rezatofighi et al., 2019) of each box with its ground truth."""
    return 1 - boxes.paired_iou(regression.boxes, regression.gt_boxes, generalised=True)


def average(losses: Tensor, valid: Tensor) -> Tensor:
    """Return the mean over each image's `valid` samples, averaged over the images.

    Every image has the same weight, so splitting a batch into micro-batches does not change the result.
    """
    return ((losses * valid).sum(1) / valid.sum(1).clamp(min=1)).mean()


def nan_unless_finite(terms: dict[str, Tensor], logits: Tensor, deltas: Tensor) -> dict[str, Tensor]:
    """Return the loss `terms`, set to NaN if any of a head's predictions is not finite.

    A loss reads only some of the predictions, but the others decide which boxes are sampled. The NaN makes
    the trainer skip such a step.
    """
    total = logits.detach().sum(dtype=torch.float32) + deltas.detach().sum(dtype=torch.float32)
    not_finite = ~(total.abs() < torch.inf)
    return {name: loss.masked_fill(not_finite, torch.nan) for name, loss in terms.items()}
