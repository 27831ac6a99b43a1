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
from frcnn.stages.proposal import Proposals
from frcnn.stages.sampling import random_keys, sample
from frcnn.tensors import GroundTruth

FIRST_OBJECT = 1 << 31  # above every anchor's index


class RoiTargets(NamedTuple):
    rois: Tensor  # [B, S, 4]
    classes: Tensor  # [B, S] 0 for background, else the object's label + 1
    valid: Tensor  # [B, S]
    deltas: Tensor  # [B, S, 4] zero for background
    sampled: Tensor  # [B, G] each object's sampled RoIs
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class ProposalTargetLayer:
    config: ProposalTarget
    box_weights: Sequence[float]

    def __call__(self, proposals: Proposals, gt: GroundTruth, seeds: Tensor) -> RoiTargets:
        config = self.config
        # A key goes with a proposal's anchor and not its rank, so rounding in the scores cannot move it.
        candidates, usable, names = proposals.boxes, proposals.valid, proposals.anchors
        if config.add_ground_truth:  # so that the head has foreground before the RPN finds any
            candidates = torch.cat([candidates, gt.boxes], dim=1)
            names = torch.cat([names, FIRST_OBJECT + gt.valid.cumsum(dim=1)], dim=1)
            usable = torch.cat([usable, gt.valid], dim=1)
        labels = match(
            candidates,
            usable,
            gt,
            positive_iou=config.positive_iou,
            negative_iou=config.negative_iou,
            ignore_overlap=config.ignore_overlap,
            promote_best=False,
        )
        index, positive, valid = sample(
            labels.positive,
            labels.negative,
            random_keys(seeds, names),
            config.samples,
            config.positive_fraction,
        )
        rois = boxes.take(candidates, index)
        object_index = labels.object_index.gather(1, index)
        classes = (gt.labels.gather(1, object_index) + 1) * positive
        deltas = boxes.encode(boxes.take(gt.boxes, object_index), rois, self.box_weights)

        sampled = count_by_object(object_index, positive, gt)
        stats = {
            "candidates": usable.sum(1),
            "foreground": labels.positive.sum(1),
            "background": labels.negative.sum(1),
            "sampled_foreground": positive.sum(1),
            "sampled_background": (valid & ~positive).sum(1),
            "objects_sampled": (sampled > 0).sum(1),
        }
        return RoiTargets(rois, classes, valid, deltas.masked_fill(~positive[..., None], 0), sampled, stats)
