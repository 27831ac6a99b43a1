"""Box losses, and the average that most terms are reduced by. S samples in each of B images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures import boxes
from frcnn.structures.batch import constant


class Losses(NamedTuple):
    terms: dict[str, Tensor]  # scalars, whose sum is minimised
    stats: dict[str, dict[str, Tensor]]  # by stage, what it took in and let through in each image
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that the stages matched and sampled


class Regression(NamedTuple):
    """Predicted deltas, with the boxes that they start from and should reach. Each is `[B, S, 4]`."""

    deltas: Tensor
    references: Tensor  # anchors or RoIs
    gt_boxes: Tensor
    weights: Sequence[float]  # the factors on the deltas

    @property
    def boxes(self) -> Tensor:
        return boxes.decode(self.deltas, self.references, self.weights)

    @property
    def gt_deltas(self) -> Tensor:
        return boxes.encode(self.gt_boxes, self.references, self.weights)

    def only(self, positive: Tensor) -> Self:
        """Background and padding get a unit square for both boxes, so that any loss is finite on them."""
        unit, keep = constant((0, 0, 1, 1), positive.device, torch.float32), positive[..., None]
        return self._replace(
            references=torch.where(keep, self.references, unit),
            gt_boxes=torch.where(keep, self.gt_boxes, unit),
        )


BoxLoss = Callable[[Regression], Tensor]  # gives each sample's loss, [B, S]


@dataclass(frozen=True)
class SmoothL1:
    beta: float

    def __call__(self, regression: Regression) -> Tensor:
        deltas, gt_deltas = regression.deltas.float(), regression.gt_deltas
        return F.smooth_l1_loss(deltas, gt_deltas, beta=self.beta, reduction="none").sum(-1)


def giou_loss(regression: Regression) -> Tensor:
    """Rezatofighi et al., 2019: 1 − IoU, plus the empty share of the box that encloses both."""
    return 1 - boxes.paired_iou(regression.boxes, regression.gt_boxes, generalised=True)


def average(losses: Tensor, valid: Tensor) -> Tensor:
    """Over each image's samples and then over the images, so that a batch may be run in micro-batches."""
    return ((losses * valid).sum(1) / valid.sum(1).clamp(min=1)).mean()
