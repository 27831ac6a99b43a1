"""FreeAnchor's stand-in for the anchor target layer: a bag of candidate anchors for each object.

B images, G objects, N anchors, M anchors in a bag, K classes. No G × N matrix is ever whole in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.stages.anchor_target import usable_anchors
from frcnn.stages.matching import chunks, in_ignored_region
from frcnn.stages.proposal import ANCHOR_BOX_WEIGHTS
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances


class Bags(NamedTuple):
    indices: Tensor  # [B, G, M] into the anchors, by falling IoU
    valid: Tensor  # [B, G, M]
    ious: Tensor  # [B, G, M]
    deltas: Tensor  # [B, G, M, 4] from each member to its object, weighted
    labels: Tensor  # [B, G] each bag's class


class BagTargets(NamedTuple):
    bags: Bags
    on_object: Tensor  # [B, N, K] the probability that the anchor's box is on an object of the class
    counted: Tensor  # [B, N] whether the anchor enters the background term
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class AnchorBagLayer:
    """The fields are keys of the config's `free_anchor` and `anchor_target` sections."""

    bag_size: int = 50
    match_iou: float = 0.6
    box_weights: Sequence[float] = (10, 10, 5, 5)
    border: float | None = None
    ignore_overlap: float = 0.5

    def __call__(
        self, grid: AnchorGrid, deltas: Tensor, gt: PaddedInstances, image_sizes: Tensor, num_classes: int
    ) -> BagTargets:
        """`deltas` `[B, N, 4]` are the predicted ones. With one class, every object is of it."""
        gt = gt.replace(labels=gt.labels.clamp(max=num_classes - 1))
        usable = usable_anchors(grid, image_sizes, self.border)
        bags = fill_bags(grid.boxes, usable, gt, self.bag_size, self.box_weights)
        predicted = boxes.decode(deltas.detach(), grid.boxes, ANCHOR_BOX_WEIGHTS)
        on_object, best_iou = _match_probability(predicted, usable, gt, num_classes, self.match_iou)
        counted = usable & ~in_ignored_region(grid.boxes, usable, gt, self.ignore_overlap)
        stats = {
            "anchors": usable.sum(1),
            "in_bags": bags.valid.sum((1, 2)),
            "on_an_object": (on_object.amax(-1) > 0).sum(1),
            "objects": gt.valid.sum(1),
            "objects_matched": (best_iou > self.match_iou).sum(1),
        }
        return BagTargets(bags, on_object, counted, stats)


def fill_bags(
    anchors: Tensor, usable: Tensor, gt: PaddedInstances, size: int, box_weights: Sequence[float]
) -> Bags:
    """Each object's `size` usable anchors of highest IoU, or as many as there are."""
    size = min(size, len(anchors))
    ious = anchors.new_empty(*gt.valid.shape, size)
    indices = torch.empty_like(ious, dtype=torch.long)
    penalty = 2 * (~usable[:, None]).float()  # puts an anchor below all the usable ones
    for span in chunks(gt.boxes, usable):
        ious[:, span], indices[:, span] = boxes.iou(gt.boxes[:, span], anchors).sub_(penalty).topk(size)
    valid = gt.valid[..., None] & (ious >= 0)
    deltas = boxes.encode(gt.boxes[:, :, None], anchors[indices], box_weights)
    return Bags(indices, valid, ious * valid, deltas.masked_fill(~valid[..., None], 0), gt.labels)


def _match_probability(
    predicted: Tensor, usable: Tensor, gt: PaddedInstances, num_classes: int, floor: float
) -> tuple[Tensor, Tensor]:
    """A ramp from 0 at IoU `floor` to 1 at the object's best IoU, and that best `[B, G]`."""
    predicted = predicted * usable[..., None]  # an empty box overlaps nothing
    gt_boxes = gt.boxes * gt.valid[..., None]
    by_class = predicted.new_zeros(len(usable), num_classes, usable.shape[1])
    best_iou = torch.zeros_like(gt_boxes[..., 0])
    for span in chunks(gt_boxes, usable):
        ious = boxes.iou(gt_boxes[:, span], predicted)  # [B, chunk, N]
        best = best_iou[:, span].copy_(ious.amax(dim=2))
        ramp = ious.sub_(floor).div_((best[..., None] - floor).clamp(min=1e-9))  # below 0 loses to the zeros
        if num_classes == 1:
            torch.maximum(by_class, ramp.amax(dim=1, keepdim=True), out=by_class)
        else:
            by_class.scatter_reduce_(1, gt.labels[:, span, None].expand_as(ramp), ramp, "amax")
    return by_class.mT, best_iou
