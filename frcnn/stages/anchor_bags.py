"""FreeAnchor's replacement for the anchor target layer: it gives each object a bag of candidate anchors.

Shapes: B images, G objects, N anchors, M anchors in a bag, K classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.config.stages import AnchorTarget, FreeAnchor
from frcnn.stages.anchor_target import usable_anchors
from frcnn.stages.matching import chunks, in_ignored_region
from frcnn.structures import boxes
from frcnn.structures.batch import constant
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder
from frcnn.structures.padded import PaddedInstances

DEFAULT = FreeAnchor()


class Bags(NamedTuple):
    """The candidate anchors of each object."""

    indices: Tensor  # [B, G, M] into the anchors, by falling IoU
    valid: Tensor  # [B, G, M]
    ious: Tensor  # [B, G, M]
    deltas: Tensor  # [B, G, M, 4] the weighted deltas from each anchor to the bag's object
    labels: Tensor  # [B, G] each bag's class


class BagTargets(NamedTuple):
    """The targets of the two terms of FreeAnchor's loss."""

    bags: Bags
    on_object: Tensor  # [B, N, K] the probability that the anchor's box is on an object of the class
    counted: Tensor  # [B, N] whether the anchor enters the background term
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class AnchorBagLayer:
    """Fills the bags. The config's `free_anchor` and `anchor_target` sections describe the fields."""

    bag_size: int = DEFAULT.bag_size
    match_iou: float = DEFAULT.match_iou
    box_weights: Sequence[float] = DEFAULT.box_weights
    border: float | None = AnchorTarget().border
    ignore_overlap: float = AnchorTarget().ignore_overlap
    box_coder: BoxCoder = ANCHOR_CODER
    overlap: boxes.Overlap = boxes.iou

    def __call__(
        self, grid: AnchorGrid, deltas: Tensor, gt: PaddedInstances, image_sizes: Tensor, num_classes: int
    ) -> BagTargets:
        """Return the targets, given the predicted `deltas` `[B, N, 4]`. For the RPN, `num_classes` is 1."""
        gt = gt.replace(labels=gt.labels.clamp(max=num_classes - 1))
        usable = usable_anchors(grid, image_sizes, self.border)
        bags = self.fill(grid.boxes, usable, gt)
        predicted = self.box_coder.decode(deltas.detach(), grid.boxes)
        on_object, best_iou = self._match_probability(predicted, usable, gt, num_classes)
        counted = usable & ~in_ignored_region(grid.boxes, usable, gt, self.ignore_overlap)
        stats = {
            "anchors": usable.sum(1),
            "in_bags": bags.valid.sum((1, 2)),
            "on_an_object": (on_object.amax(-1) > 0).sum(1),
            "objects": gt.valid.sum(1),
            "objects_matched": (best_iou > self.match_iou).sum(1),
        }
        return BagTargets(bags, on_object, counted, stats)

    def fill(self, anchors: Tensor, usable: Tensor, gt: PaddedInstances) -> Bags:
        """Return each object's bag: the `bag_size` usable anchors that have the highest IoU with it."""
        size = min(self.bag_size, len(anchors))
        ious = anchors.new_empty(*gt.valid.shape, size)
        indices = torch.empty_like(ious, dtype=torch.long)
        penalty = 2 * (~usable[:, None]).float()  # ranks an unusable anchor below all usable ones
        for span in chunks(gt.boxes, usable):
            ious[:, span], indices[:, span] = (
                self.overlap(gt.boxes[:, span], anchors).sub_(penalty).topk(size)
            )
        valid = gt.valid[..., None] & (ious >= 0)
        weights = constant(self.box_weights, anchors.device, torch.float32)
        deltas = self.box_coder.encode(gt.boxes[:, :, None], anchors[indices]) * weights
        return Bags(indices, valid, ious * valid, deltas.masked_fill(~valid[..., None], 0), gt.labels)

    def _match_probability(
        self, predicted: Tensor, usable: Tensor, gt: PaddedInstances, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        """Return `BagTargets.on_object`, and each object's best IoU `[B, G]` with a predicted box.

        The probability rises linearly from 0 at `match_iou` to 1 at the object's best IoU.
        """
        weight, is_padding, floor = usable[:, None].float(), ~gt.valid[..., None], self.match_iou
        by_class = predicted.new_zeros(len(usable), num_classes, usable.shape[1])
        best_iou = torch.zeros_like(gt.boxes[..., 0])
        for span in chunks(gt.boxes, usable):
            ious = self.overlap(gt.boxes[:, span], predicted).mul_(weight)  # [B, chunk, N]
            best = best_iou[:, span].copy_(ious.masked_fill_(is_padding[:, span], 0).amax(dim=2))
            ramp = ious.sub_(floor).div_((best[..., None] - floor).clamp(min=1e-9))
            if num_classes == 1:  # `by_class` starts at 0, so the maximum also cuts off a negative ramp
                by_class = torch.maximum(by_class, ramp.amax(dim=1, keepdim=True))
            else:
                by_class.scatter_reduce_(1, gt.labels[:, span, None].expand_as(ramp), ramp, "amax")
        return by_class.mT, best_iou
