"""The proposal target layer: it samples the RoIs that the RoI head learns from, and gives each its target.

Shapes: B images, G objects, P proposals, S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.config.stages import ProposalTarget
from frcnn.stages.matching import Match, match, objects_of
from frcnn.stages.proposal import Proposals
from frcnn.stages.sampling import KEY_RANGE, Sampler, random_keys, sample_randomly
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

DEFAULT = ProposalTarget()
FIRST_OBJECT = 1 << 31  # the ids of ground-truth boxes start here, above the index of every anchor
JITTER = 0.2  # a side of a jittered copy moves by up to this share of the box


class RoiTargets(NamedTuple):
    """RoIs, with the class and the box that the head should predict for each."""

    rois: Tensor  # [B, S, 4]
    classes: Tensor  # [B, S] 0 for background, else the object's label + 1
    valid: Tensor  # [B, S]
    object_index: Tensor  # [B, S] the object of each foreground RoI
    gt_boxes: Tensor  # [B, S, 4] the box of that object


class SampledRois(NamedTuple):
    """The result of the proposal target layer."""

    targets: RoiTargets
    gt_matched: dict[str, Tensor]  # [B, G] masks of the objects that passed each named filter
    stats: dict[str, Tensor]  # counts for each image, [B]


# Any proposal target layer takes the proposals, the ground truth and each image's seed.
ProposalTargetStage = Callable[[Proposals, PaddedInstances, Tensor], SampledRois]


@dataclass(frozen=True)
class ProposalTargetLayer:
    """Labels and samples the proposals. The config's `proposal_target` section describes the fields."""

    samples: int = DEFAULT.samples
    positive_fraction: float = DEFAULT.positive_fraction
    positive_iou: float = DEFAULT.positive_iou
    negative_iou: float = DEFAULT.negative_iou
    add_ground_truth: bool = DEFAULT.add_ground_truth
    jittered_copies: int = DEFAULT.jittered_copies
    ignore_overlap: float = DEFAULT.ignore_overlap
    sampler: Sampler = sample_randomly
    overlap: boxes.Overlap = boxes.iou

    def __call__(self, proposals: Proposals, gt: PaddedInstances, seeds: Tensor) -> SampledRois:
        """Return the sampled RoIs of each image. `seeds` `[B]` decide which are drawn."""
        # A proposal's random key depends on its anchor, not its rank, so score rounding cannot change it.
        candidates, usable, ids = proposals.boxes, proposals.valid, proposals.anchors
        if self.add_ground_truth:  # so that the head has foreground before the RPN finds any
            added = self._ground_truth(gt, seeds)
            candidates, usable, ids = (
                torch.cat(pair, dim=1) for pair in zip((candidates, usable, ids), added, strict=True)
            )
        labels = self._match(candidates, usable, gt, self.positive_iou, self.negative_iou)
        index, positive, valid = self.sampler(
            labels, random_keys(seeds, ids), self.samples, self.positive_fraction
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

    def label(self, rois: Tensor, valid: Tensor, gt: PaddedInstances, min_iou: float) -> RoiTargets:
        """Return targets for all `rois`, for a cascade. A RoI with at least `min_iou` is foreground."""
        labels = self._match(rois, valid, gt, min_iou, min_iou)
        return _targets(rois, labels.object_index, labels.positive, labels.positive | labels.negative, gt)

    def _match(
        self,
        candidates: Tensor,
        usable: Tensor,
        gt: PaddedInstances,
        positive_iou: float,
        negative_iou: float,
    ) -> Match:
        return match(
            candidates,
            usable,
            gt,
            positive_iou=positive_iou,
            negative_iou=negative_iou,
            ignore_overlap=self.ignore_overlap,
            allow_low_quality_matches=False,
            overlap=self.overlap,
        )

    def _ground_truth(self, gt: PaddedInstances, seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ground-truth boxes and their jittered copies, with a validity mask and ids."""
        ids, copies = FIRST_OBJECT + gt.valid.cumsum(dim=1), self.jittered_copies
        if not copies:
            return gt.boxes, gt.valid, ids
        sides = torch.arange(4 * copies, device=ids.device).view(copies, 4)
        counters = ids[:, :, None, None] + ((sides + 1) << 20)  # [B, G, copies, 4]
        noise = random_keys(seeds + 1, counters.flatten(1)).view_as(counters) / (KEY_RANGE / 2) - 1
        sizes = (gt.boxes[..., 2:] - gt.boxes[..., :2]).repeat(1, 1, 2)
        moved = gt.boxes[:, :, None] + JITTER * noise * sizes[:, :, None]
        return (
            torch.cat([gt.boxes, moved.flatten(1, 2)], dim=1),
            torch.cat([gt.valid, gt.valid[..., None].expand(-1, -1, copies).flatten(1)], dim=1),
            torch.cat([ids, counters[..., 0].flatten(1)], dim=1),
        )


def _targets(
    rois: Tensor, object_index: Tensor, positive: Tensor, valid: Tensor, gt: PaddedInstances
) -> RoiTargets:
    classes = (gt.labels.gather(1, object_index) + 1) * positive
    return RoiTargets(rois, classes, valid, object_index, boxes.take(gt.boxes, object_index))
