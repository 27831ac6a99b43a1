"""The anchor target layer: the few anchors that the RPN learns from, and what it should say of them.

B images, G objects, N anchors, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from frcnn import boxes
from frcnn.anchors.grid import AnchorGrid
from frcnn.config.stages import AnchorTarget
from frcnn.stages.matching import count_by_object, match
from frcnn.stages.proposal import RPN_BOX_WEIGHTS
from frcnn.stages.sampling import random_keys, sample
from frcnn.tensors import GroundTruth


class AnchorTargets(NamedTuple):
    indices: Tensor  # [B, S] into the anchors
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]
    offsets: Tensor  # [B, S, 4] zero unless positive
    best_iou: Tensor  # [B, G] each object's IoU with its best usable anchor
    matched: Tensor  # [B, G] each object's positive anchors
    sampled: Tensor  # [B, G] how many of those were drawn
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class AnchorTargetLayer:
    config: AnchorTarget

    def __call__(
        self, grid: AnchorGrid, truth: GroundTruth, image_sizes: Tensor, seeds: Tensor
    ) -> AnchorTargets:
        config = self.config
        usable = grid.over_image(image_sizes)
        if config.border is not None:
            usable = usable & _inside(grid.boxes, image_sizes, config.border)
        labels = match(
            grid.boxes,
            usable,
            truth,
            positive_iou=config.positive_iou,
            negative_iou=config.negative_iou,
            ignore_overlap=config.ignore_overlap,
            promote_best=config.promote_best,
        )
        keys = random_keys(seeds, usable.cumsum(dim=1))  # a count that the batch's padding cannot change
        index, positive, valid = sample(
            labels.positive, labels.negative, keys, config.samples, config.positive_fraction
        )
        object_index = labels.object_index.gather(1, index)
        gt_boxes = boxes.take(truth.boxes, object_index)
        offsets = boxes.encode(gt_boxes, boxes.take(grid.boxes, index), RPN_BOX_WEIGHTS)

        matched = count_by_object(labels.object_index, labels.positive, truth)
        sampled = count_by_object(object_index, positive, truth)
        stats = {
            "anchors": usable.sum(1),
            "positive": labels.positive.sum(1),
            "negative": labels.negative.sum(1),
            "sampled_positive": positive.sum(1),
            "sampled_negative": (valid & ~positive).sum(1),
            "objects": truth.valid.sum(1),
            "objects_matched": (matched > 0).sum(1),
            "objects_sampled": (sampled > 0).sum(1),
        }
        offsets = offsets.masked_fill(~positive[..., None], 0)
        return AnchorTargets(index, positive, valid, offsets, labels.best_iou, matched, sampled, stats)


def _inside(anchors: Tensor, image_sizes: Tensor, margin: float) -> Tensor:
    """`[B, N]`: whether an anchor lies within `margin` pixels of its own image."""
    x1, y1, x2, y2 = anchors.unbind(-1)
    height, width = image_sizes[:, :1], image_sizes[:, 1:]
    return (x1 >= -margin) & (y1 >= -margin) & (x2 <= width + margin) & (y2 <= height + margin)
