"""An anchor target layer that samples each object's nearest anchors, and the hardest negatives.

An IoU threshold gives a large object hundreds of positive anchors, and a tiny object none. This layer gives
every object the same number.

Shapes: B images, G objects, N anchors, K anchors for each object, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.ops.top_k import top_k
from frcnn.stages.anchor_target import DEFAULT, AnchorTargets, usable_anchors
from frcnn.stages.matching import in_ignored_region, objects_of
from frcnn.stages.sampling import KEY_RANGE, random_keys
from frcnn.structures import boxes
from frcnn.structures.batch import constant
from frcnn.structures.padded import PaddedInstances

SHIFT_WEIGHT = 2  # shifting a box by 10% of its side loses twice as much IoU as resizing that side by 10%


class Nearest(NamedTuple):
    """The K nearest anchors of each object."""

    indices: Tensor  # [B, G, K] into the anchors, nearest first
    positive: Tensor  # [B, G, K] False where another object is nearer to the anchor
    taken: Tensor  # [B, N] whether the anchor is among the nearest of any object


@dataclass(frozen=True)
class NearestAnchorTargetLayer:
    """Labels anchors by distance. The config's `anchor_target` section describes the fields."""

    nearest: int = DEFAULT.nearest
    samples: int = DEFAULT.samples
    positive_fraction: float = DEFAULT.positive_fraction
    border: float | None = DEFAULT.border
    ignore_overlap: float = DEFAULT.ignore_overlap

    def __call__(
        self, grid: AnchorGrid, gt: PaddedInstances, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        """Return the sampled anchors. The negatives are those with the highest `grid.objectness`."""
        assert grid.objectness is not None, (
            "Set grid.objectness to the RPN's logits before calling this layer."
        )
        usable = usable_anchors(grid, image_sizes, self.border)
        indices, positive, taken = nearest_anchors(grid, usable, gt, self.nearest)
        negative = usable & ~taken & ~in_ignored_region(grid.boxes, usable, gt, self.ignore_overlap)

        # If there are too many positives, every object's nearest anchor comes first, then its second nearest.
        quota, per_object = int(self.samples * self.positive_fraction), indices.shape[2]
        slots = torch.arange(indices[0].numel(), device=indices.device)[None]
        # These are a table, because `torch.compile` would multiply `slots` in 32 bits, which overflows.
        by_rank = constant(range(per_object * KEY_RANGE, 0, -KEY_RANGE), slots.device, torch.long)
        priority = by_rank[slots % per_object] + random_keys(seeds, slots)
        priority, chosen = (priority * positive.flatten(1)).topk(min(quota, slots.shape[1]))
        hardest, found = top_k(grid.objectness, negative, self.samples - quota)

        index = torch.cat([indices.flatten(1).gather(1, chosen), hardest], dim=1)
        is_positive = torch.cat([priority > 0, torch.zeros_like(found)], dim=1)
        object_index = torch.cat([chosen // per_object, torch.zeros_like(hardest)], dim=1)
        matched = positive.any(dim=2)
        sampled = objects_of(object_index, is_positive, gt)
        stats = {
            "anchors": usable.sum(1),
            "positive": positive.sum((1, 2)),
            "negative": negative.sum(1),
            "objects": gt.valid.sum(1),
            "objects_matched": matched.sum(1),
            "sampled_positive": is_positive.sum(1),
            "sampled_negative": found.sum(1),
            "objects_sampled": sampled.sum(1),
        }
        return AnchorTargets(
            index,
            is_positive,
            torch.cat([priority > 0, found], dim=1),
            boxes.take(gt.boxes, object_index),
            {"matched_to_an_anchor": matched, "sampled_for_the_RPN": sampled},
            stats,
            positives_per_object=self.nearest,
        )


def nearest_anchors(grid: AnchorGrid, usable: Tensor, gt: PaddedInstances, count: int) -> Nearest:
    """Return the `count` nearest usable anchors of each object.

    The distance is the length of the deltas from the object to the anchor, so the two need not overlap.
    """
    centres, sizes = boxes.centre_form(gt.boxes)
    sizes, found = sizes.clamp(min=boxes.TINY), []
    for level, span in zip(grid.levels, grid.spans(), strict=True):
        cells = (level.rows, level.columns, level.shapes)
        squares, index = _candidates(
            grid.boxes[span].unflatten(0, cells), usable[:, span].unflatten(1, cells), centres, sizes, count
        )
        found.append((squares, index + span.start))
    squares, indices = (torch.cat(each, dim=2) for each in zip(*found, strict=True))
    distances, nearest = squares.topk(min(count, len(grid.boxes)), largest=False)
    indices = indices.gather(2, nearest)

    # An anchor that several objects chose goes to the nearest of them.
    distances = distances.masked_fill(~gt.valid[..., None], torch.inf).flatten(1)
    least = distances.new_full(usable.shape, torch.inf).scatter_reduce(
        1, indices.flatten(1), distances, "amin"
    )
    positive = (distances == least.gather(1, indices.flatten(1))) & distances.isfinite()
    return Nearest(indices, positive.view_as(indices), least.isfinite())


def _candidates(
    anchors: Tensor, usable: Tensor, centres: Tensor, sizes: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices of the anchors on one level that may be an object's nearest.

    `anchors` is `[rows, columns, A, 4]` and `usable` `[B, rows, columns, A]`. For each of the A shapes, the
    squared distance is a term for the row plus a term for the column, and the usable cells form a rectangle.
    So an object's nearest anchors lie in its `count` nearest rows and columns.
    """

    def along(axis: int, line: Tensor, in_use: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distance terms and the indices of the nearest cells on one axis, `[B, G, A, count]`."""
        line_centres, line_sizes = (each[..., axis].T for each in boxes.centre_form(line))
        centre, size = centres[..., axis, None, None], sizes[..., axis, None, None]
        shifts = (line_centres - centre).abs().masked_fill(~in_use.transpose(1, 2)[:, None], torch.inf)
        shifts, cells = shifts.topk(min(count, len(line)), largest=False)
        return (SHIFT_WEIGHT * shifts / size).square() + (line_sizes[:, :1] / size).log().square(), cells

    x, column = along(0, anchors[0], usable.any(1))
    y, row = along(1, anchors[:, 0], usable.any(2))
    _, columns, shapes, _ = anchors.shape
    shape = torch.arange(shapes, device=anchors.device)[:, None]
    index = (row * (columns * shapes))[..., None] + (column * shapes + shape)[..., None, :]
    return (y[..., None] + x[..., None, :]).flatten(2), index.flatten(2)
