"""The proposal target layer: the RoIs that the head learns from, and what it should say of them.

B images, G objects, P proposals, S samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn import boxes
from frcnn.config.stages import ProposalTarget
from frcnn.stages.matching import count_by_object, match
from frcnn.stages.sampling import sample
from frcnn.tensors import GroundTruth


class RoiTargets(NamedTuple):
    rois: Tensor  # [B, S, 4]
    classes: Tensor  # [B, S] 0 for background, else the object's label + 1
    valid: Tensor  # [B, S]
    offsets: Tensor  # [B, S, 4] zero for background
    sampled: Tensor  # [B, G] each object's sampled RoIs
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class ProposalTargetLayer:
    config: ProposalTarget
    box_weights: Sequence[float]

    def __call__(self, proposals: Tensor, usable: Tensor, truth: GroundTruth, seeds: Tensor) -> RoiTargets:
        """`proposals` is `[B, P, 4]`, and `usable` `[B, P]` is False in its padding."""
        config = self.config
        if config.add_ground_truth:  # so that the head has foreground before the RPN finds any
            proposals = torch.cat([proposals, truth.boxes], dim=1)
            usable = torch.cat([usable, truth.valid], dim=1)
        labels = match(
            proposals,
            usable,
            truth,
            positive_iou=config.positive_iou,
            negative_iou=config.negative_iou,
            ignore_overlap=config.ignore_overlap,
            promote_best=False,
        )
        index, positive, valid = sample(
            labels.positive, labels.negative, seeds, config.samples, config.positive_fraction
        )
        rois = boxes.take(proposals, index)
        object_index = labels.object_index.gather(1, index)
        classes = (truth.labels.gather(1, object_index) + 1) * positive
        offsets = boxes.encode(boxes.take(truth.boxes, object_index), rois, self.box_weights)

        sampled = count_by_object(object_index, positive, truth)
        stats = {
            "candidates": usable.sum(1),
            "foreground": labels.positive.sum(1),
            "background": labels.negative.sum(1),
            "sampled_foreground": positive.sum(1),
            "sampled_background": (valid & ~positive).sum(1),
            "objects_sampled": (sampled > 0).sum(1),
        }
        return RoiTargets(rois, classes, valid, offsets.masked_fill(~positive[..., None], 0), sampled, stats)
