"""The anchor target layer: the few anchors that the RPN learns from, and what it should say of them.

B images, G objects, N anchors, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from frcnn import boxes
from frcnn.anchors.grid import AnchorGrid
from frcnn.config.stages import AnchorTarget
from frcnn.stages.matching import Match, count_by_object, match
from frcnn.stages.proposal import ANCHOR_BOX_WEIGHTS
from frcnn.stages.sampling import random_keys, sample
from frcnn.tensors import GroundTruth


class AnchorLabels(NamedTuple):
    """Every anchor, before sampling."""

    match: Match
    usable: Tensor  # [B, N]
    matched: Tensor  # [B, G] each object's positive anchors
    served: dict[str, Tensor]  # [B, G] masks of the objects that got so far
    stats: dict[str, Tensor]  # counts for each image, [B]


class AnchorTargets(NamedTuple):
    indices: Tensor  # [B, S] into the anchors
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]
    deltas: Tensor  # [B, S, 4] zero unless positive
    served: dict[str, Tensor]
    stats: dict[str, Tensor]


@dataclass(frozen=True)
class AnchorTargetLayer:
    config: AnchorTarget

    def __call__(
        self, grid: AnchorGrid, gt: GroundTruth, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        labels, usable, _, served, stats = self.label(grid, gt, image_sizes)
        keys = random_keys(seeds, usable.cumsum(dim=1))  # a count that the batch's padding cannot change
        index, positive, valid = sample(
            labels.positive, labels.negative, keys, self.config.samples, self.config.positive_fraction
        )
        object_index = labels.object_index.gather(1, index)
        gt_boxes = boxes.take(gt.boxes, object_index)
        deltas = boxes.encode(gt_boxes, boxes.take(grid.boxes, index), ANCHOR_BOX_WEIGHTS)
        deltas = deltas.masked_fill(~positive[..., None], 0)

        sampled = count_by_object(object_index, positive, gt) > 0
        stats = stats | {
            "sampled_positive": positive.sum(1),
            "sampled_negative": (valid & ~positive).sum(1),
            "objects_sampled": sampled.sum(1),
        }
        return AnchorTargets(index, positive, valid, deltas, served | {"sampled_for_the_RPN": sampled}, stats)

    def label(self, grid: AnchorGrid, gt: GroundTruth, image_sizes: Tensor) -> AnchorLabels:
        config = self.config
        usable = usable_anchors(grid, image_sizes, config.border)
        labels = match(
            grid.boxes,
            usable,
            gt,
            positive_iou=config.positive_iou,
            negative_iou=config.negative_iou,
            ignore_overlap=config.ignore_overlap,
            promote_best=config.promote_best,
        )
        matched = count_by_object(labels.object_index, labels.positive, gt)
        served = {
            "matched_to_an_anchor": matched > 0,
            "matched_without_the_fallback": (matched > 0) & (labels.best_iou >= config.positive_iou),
        }
        stats = {
            "anchors": usable.sum(1),
            "positive": labels.positive.sum(1),
            "negative": labels.negative.sum(1),
            "objects": gt.valid.sum(1),
            "objects_matched": (matched > 0).sum(1),
        }
        return AnchorLabels(labels, usable, matched, served, stats)


def usable_anchors(grid: AnchorGrid, image_sizes: Tensor, border: float | None) -> Tensor:
    """`[B, N]`: the anchors over an image that cross its edge by no more than `border` pixels."""
    usable = grid.over_image(image_sizes)
    if border is None:
        return usable
    x1, y1, x2, y2 = grid.boxes.unbind(-1)
    height, width = image_sizes[:, :1], image_sizes[:, 1:]
    return usable & (x1 >= -border) & (y1 >= -border) & (x2 <= width + border) & (y2 <= height + border)
