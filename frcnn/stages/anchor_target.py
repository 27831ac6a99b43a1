"""The anchor target layer: the few anchors that the RPN learns from, and what it should say of them.

B images, G objects, N anchors, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.stages.matching import Match, match, objects_of
from frcnn.stages.sampling import Sampler, random_keys, sample_randomly
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances


class AnchorLabels(NamedTuple):
    """Every anchor, before sampling."""

    match: Match
    usable: Tensor  # [B, N]
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that got so far
    stats: dict[str, Tensor]  # counts for each image, [B]


class AnchorTargets(NamedTuple):
    indices: Tensor  # [B, S] into the anchors
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]
    gt_boxes: Tensor  # [B, S, 4] the box of each positive's object
    gt_matched: dict[str, Tensor]
    stats: dict[str, Tensor]


@dataclass(frozen=True)
class AnchorTargetLayer:
    """The fields are the config's `anchor_target` keys. There, low-quality matches are `promote_best`."""

    samples: int = 256
    positive_fraction: float = 0.5
    positive_iou: float = 0.7
    negative_iou: float = 0.3
    allow_low_quality_matches: bool = True
    border: float | None = None
    ignore_overlap: float = 0.5
    sampler: Sampler = sample_randomly

    def __call__(
        self, grid: AnchorGrid, gt: PaddedInstances, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        labels, usable, gt_matched, stats = self.label(grid, gt, image_sizes)
        keys = random_keys(seeds, usable.cumsum(dim=1))  # a count that the batch's padding cannot change
        index, positive, valid = self.sampler(labels, keys, self.samples, self.positive_fraction)
        object_index = labels.object_index.gather(1, index)
        gt_boxes = boxes.take(gt.boxes, object_index)

        sampled = objects_of(object_index, positive, gt)
        stats = stats | {
            "sampled_positive": positive.sum(1),
            "sampled_negative": (valid & ~positive).sum(1),
            "objects_sampled": sampled.sum(1),
        }
        return AnchorTargets(
            index, positive, valid, gt_boxes, gt_matched | {"sampled_for_the_RPN": sampled}, stats
        )

    def label(self, grid: AnchorGrid, gt: PaddedInstances, image_sizes: Tensor) -> AnchorLabels:
        usable = usable_anchors(grid, image_sizes, self.border)
        labels = match(
            grid.boxes,
            usable,
            gt,
            positive_iou=self.positive_iou,
            negative_iou=self.negative_iou,
            ignore_overlap=self.ignore_overlap,
            allow_low_quality_matches=self.allow_low_quality_matches,
        )
        matched = objects_of(labels.object_index, labels.positive, gt)
        gt_matched = {
            "matched_to_an_anchor": matched,
            "matched_without_the_fallback": matched & (labels.best_iou >= self.positive_iou),
        }
        stats = {
            "anchors": usable.sum(1),
            "positive": labels.positive.sum(1),
            "negative": labels.negative.sum(1),
            "objects": gt.valid.sum(1),
            "objects_matched": matched.sum(1),
        }
        return AnchorLabels(labels, usable, gt_matched, stats)


def usable_anchors(grid: AnchorGrid, image_sizes: Tensor, border: float | None) -> Tensor:
    """`[B, N]`: the anchors over an image that cross its edge by no more than `border` pixels."""
    usable = grid.over_image(image_sizes)
    if border is None:
        return usable
    x1, y1, x2, y2 = grid.boxes.unbind(-1)
    height, width = image_sizes[:, :1], image_sizes[:, 1:]
    return usable & (x1 >= -border) & (y1 >= -border) & (x2 <= width + border) & (y2 <= height + border)
