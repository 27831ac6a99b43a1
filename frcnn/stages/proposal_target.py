"""The proposal target layer: the RoIs that the head learns from, and what it should say of them.

B images, G objects, P proposals, S samples.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.stages.matching import Match, match, objects_of
from frcnn.stages.proposal import Proposals
from frcnn.stages.sampling import KEY_RANGE, Sampler, random_keys, sample_randomly
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

FIRST_OBJECT = 1 << 31  # above every anchor's index
JITTER = 0.2  # a side of a jittered copy moves by up to this share of the box


class RoiTargets(NamedTuple):
    rois: Tensor  # [B, S, 4]
    classes: Tensor  # [B, S] 0 for background, else the object's label + 1
    valid: Tensor  # [B, S]
    object_index: Tensor  # [B, S] the object of each foreground RoI
    gt_boxes: Tensor  # [B, S, 4] and its box


class SampledRois(NamedTuple):
    targets: RoiTargets
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that got so far
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class ProposalTargetLayer:
    """The fields are the keys of the config's `proposal_target` section."""

    samples: int = 512
    positive_fraction: float = 0.25
    positive_iou: float = 0.5
    negative_iou: float = 0.5
    add_ground_truth: bool = True
    jittered_copies: int = 0
    ignore_overlap: float = 0.5
    sampler: Sampler = sample_randomly

    def __call__(self, proposals: Proposals, gt: PaddedInstances, seeds: Tensor) -> SampledRois:
        # A key goes with a proposal's anchor and not its rank, so rounding in the scores cannot move it.
        candidates, usable, names = proposals.boxes, proposals.valid, proposals.anchors
        if self.add_ground_truth:  # so that the head has foreground before the RPN finds any
            added = self._ground_truth(gt, seeds)
            candidates, usable, names = (
                torch.cat(pair, dim=1) for pair in zip((candidates, usable, names), added, strict=True)
            )
        labels = self._match(candidates, usable, gt)
        index, positive, valid = self.sampler(
            labels, random_keys(seeds, names), self.samples, self.positive_fraction
        )
        object_index = labels.object_index.gather(1, index)

        sampled = objects_of(object_index, positive, gt)
        stats = {
            "candidates": usable.sum(1),
            "foreground": labels.positive.sum(1),
            "background": labels.negative.sum(1),
            "sampled_foreground": positive.sum(1),
            "sampled_background": (valid & ~positive).sum(1),
            "objects_sampled": sampled.sum(1),
        }
        targets = _targets(boxes.take(candidates, index), object_index, positive, valid, gt)
        return SampledRois(targets, {"sampled_for_the_head": sampled}, stats)

    def label(self, rois: Tensor, valid: Tensor, gt: PaddedInstances) -> RoiTargets:
        """Targets for every one of `rois`, as a later stage of a cascade needs."""
        labels = self._match(rois, valid, gt)
        return _targets(rois, labels.object_index, labels.positive, labels.positive | labels.negative, gt)

    def _match(self, candidates: Tensor, usable: Tensor, gt: PaddedInstances) -> Match:
        return match(
            candidates,
            usable,
            gt,
            positive_iou=self.positive_iou,
            negative_iou=self.negative_iou,
            ignore_overlap=self.ignore_overlap,
            allow_low_quality_matches=False,
        )

    def _ground_truth(self, gt: PaddedInstances, seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The objects' boxes and their jittered copies, with a mask and a name for each."""
        names, copies = FIRST_OBJECT + gt.valid.cumsum(dim=1), self.jittered_copies
        if not copies:
            return gt.boxes, gt.valid, names
        sides = torch.arange(4 * copies, device=names.device).view(copies, 4)
        counters = names[:, :, None, None] + ((sides + 1) << 20)  # [B, G, copies, 4]
        noise = random_keys(seeds + 1, counters.flatten(1)).view_as(counters) / (KEY_RANGE / 2) - 1
        sizes = (gt.boxes[..., 2:] - gt.boxes[..., :2]).repeat(1, 1, 2)
        moved = gt.boxes[:, :, None] + JITTER * noise * sizes[:, :, None]
        return (
            torch.cat([gt.boxes, moved.flatten(1, 2)], dim=1),
            torch.cat([gt.valid, gt.valid[..., None].expand(-1, -1, copies).flatten(1)], dim=1),
            torch.cat([names, counters[..., 0].flatten(1)], dim=1),
        )


def _targets(
    rois: Tensor, object_index: Tensor, positive: Tensor, valid: Tensor, gt: PaddedInstances
) -> RoiTargets:
    classes = (gt.labels.gather(1, object_index) + 1) * positive
    return RoiTargets(rois, classes, valid, object_index, boxes.take(gt.boxes, object_index))
