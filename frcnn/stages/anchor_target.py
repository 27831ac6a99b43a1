"""The anchor target layer: it samples the anchors that the RPN learns from, and gives each its target.

Shapes: B images, G objects, N anchors, S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.config.stages import AnchorTarget
from frcnn.stages.matching import Match, match, objects_of
from frcnn.stages.sampling import Sampler, random_keys, sample_randomly
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

DEFAULT = AnchorTarget()


class AnchorLabels(NamedTuple):
    """The label of every anchor, before sampling."""

    match: Match
    usable: Tensor  # [B, N]
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that passed each named filter
    stats: dict[str, Tensor]  # counts for each image, [B]


class AnchorTargets(NamedTuple):
    """The sampled anchors and their targets."""

    indices: Tensor  # [B, S] into the anchors
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]
    gt_boxes: Tensor  # [B, S, 4] the box of each positive's object
    gt_matched: dict[str, Tensor]  # as in `AnchorLabels`
    stats: dict[str, Tensor]
    positives_per_object: int | None = None  # set by a layer that gives every object the same number


# Any anchor target layer takes the anchors, the ground truth, the image sizes and each image's seed.
AnchorTargetStage = Callable[[AnchorGrid, PaddedInstances, Tensor, Tensor], AnchorTargets]


@dataclass(frozen=True)
class AnchorTargetLayer:
    """Labels anchors by IoU and samples them. The config's `anchor_target` section describes the fields."""

    samples: int = DEFAULT.samples
    positive_fraction: float = DEFAULT.positive_fraction
    positive_iou: float = DEFAULT.positive_iou
    negative_iou: float = DEFAULT.negative_iou
    allow_low_quality_matches: bool = DEFAULT.promote_best
    border: float | None = DEFAULT.border
    ignore_overlap: float = DEFAULT.ignore_overlap
    sampler: Sampler = sample_randomly
    overlap: boxes.Overlap = boxes.iou

    def __call__(
        self, grid: AnchorGrid, gt: PaddedInstances, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        """Return the sampled anchors of each image. `seeds` `[B]` decide which are drawn."""
        labels = self.label(grid, gt, image_sizes)
        # Only usable anchors are numbered, so the padding of the batch cannot change an anchor's key.
        keys = random_keys(seeds, labels.usable.cumsum(dim=1))
        index, positive, valid = self.sampler(labels.match, keys, self.samples, self.positive_fraction)
        object_index = labels.match.object_index.gather(1, index)
        gt_boxes = boxes.take(gt.boxes, object_index)

        sampled = objects_of(object_index, positive, gt)
        stats = labels.stats | {
            "sampled_positive": positive.sum(1),
            "sampled_negative": (valid & ~positive).sum(1),
            "objects_sampled": sampled.sum(1),
        }
        gt_matched = labels.gt_matched | {"sampled_for_the_RPN": sampled}
        return AnchorTargets(index, positive, valid, gt_boxes, gt_matched, stats)

    def label(self, grid: AnchorGrid, gt: PaddedInstances, image_sizes: Tensor) -> AnchorLabels:
        """Return the label of every anchor. RetinaNet learns from all of them, without sampling."""
        usable = usable_anchors(grid, image_sizes, self.border)
        labels = match(
            grid.boxes,
            usable,
            gt,
            positive_iou=self.positive_iou,
            negative_iou=self.negative_iou,
            ignore_overlap=self.ignore_overlap,
            allow_low_quality_matches=self.allow_low_quality_matches,
            overlap=self.overlap,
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
    """Return a mask `[B, N]` of the anchors that lie over the image and at most `border` pixels outside."""
    usable = grid.over_image(image_sizes)
    if border is None:
        return usable
    x1, y1, x2, y2 = grid.boxes.unbind(-1)
    height, width = image_sizes[:, :1], image_sizes[:, 1:]
    return usable & (x1 >= -border) & (y1 >= -border) & (x2 <= width + border) & (y2 <= height + border)
