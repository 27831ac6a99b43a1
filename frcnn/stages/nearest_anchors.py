"""An anchor target layer with no IoU thresholds: each object's nearest anchors, and the hardest negatives.

A threshold gives a large object hundreds of positives and a tiny one none. Here each has the same number.

B images, G objects, N anchors, K anchors for each object, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.ops.top_k import top_k
from frcnn.stages.anchor_target import AnchorTargets, usable_anchors
from frcnn.stages.matching import in_ignored_region, objects_of
from frcnn.stages.sampling import KEY_RANGE, random_keys
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

SHIFT_WEIGHT = 2  # a shift by a share of the box costs twice the IoU that a change of size by it does


class Nearest(NamedTuple):
    indices: Tensor  # [B, G, K] into the anchors, nearest first
    positive: Tensor  # [B, G, K] False where another object is nearer to the anchor
    taken: Tensor  # [B, N] whether the anchor is any object's


@dataclass(frozen=True)
class NearestAnchorTargetLayer:
    """The fields are the keys of the config's `anchor_target` section."""

    nearest: int = 9
    samples: int = 256
    positive_fraction: float = 0.5
    border: float | None = None
    ignore_overlap: float = 0.5

    def __call__(
        self, grid: AnchorGrid, logits: Tensor, gt: PaddedInstances, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        """`logits` `[B, N]` are the RPN's. The negatives that it scores highest are the ones sampled."""
        usable = usable_anchors(grid, image_sizes, self.border)
        indices, positive, taken = nearest_anchors(grid, usable, gt, self.nearest)
        negative = usable & ~taken & ~in_ignored_region(grid.boxes, usable, gt, self.ignore_overlap)

        # Where the positives do not all fit, each object's nearest come first.
        quota, per_object = int(self.samples * self.positive_fraction), indices.shape[2]
        slots = torch.arange(indices[0].numel(), device=indices.device)[None]
        priority = (per_object - slots % per_object) * KEY_RANGE + random_keys(seeds, slots)
        priority, chosen = (priority * positive.flatten(1)).topk(min(quota, slots.shape[1]))
        hardest, found = top_k(logits, negative, self.samples - quota)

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
        )


def nearest_anchors(grid: AnchorGrid, usable: Tensor, gt: PaddedInstances, count: int) -> Nearest:
    """The distance is the length of the deltas from the object to the anchor, which needs no overlap."""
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

    distances = distances.masked_fill(~gt.valid[..., None], torch.inf).flatten(1)
    least = distances.new_full(usable.shape, torch.inf).scatter_reduce(
        1, indices.flatten(1), distances, "amin"
    )
    positive = (distances == least.gather(1, indices.flatten(1))) & distances.isfinite()
    return Nearest(indices, positive.view_as(indices), least.isfinite())


def _candidates(
    anchors: Tensor, usable: Tensor, centres: Tensor, sizes: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The squared distances and the indices of the anchors of one level that may be an object's nearest.

    `anchors` is `[rows, columns, A, 4]` and `usable` `[B, rows, columns, A]`. For one shape, the squared
    distance is a term for the row plus one for the column, and the usable cells form a rectangle. So its
    nearest anchors lie in its `count` nearest rows and columns.
    """

    def along(axis: int, line: Tensor, in_use: Tensor) -> tuple[Tensor, Tensor]:
        """Both `[B, G, A, count]`. The term for the shape's side along this axis is included."""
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
