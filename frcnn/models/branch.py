"""A branch of the RoI head: a further output for each object, such as the mask of Mask R-CNN.

Shapes: B images, F foreground RoIs, D detections.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.models.pooling import Features
from frcnn.ops.top_k import top_k, trimmed
from frcnn.stages.proposal_target import RoiTargets
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances


class RoIBranch(nn.Module, ABC):
    """Learns from the sampled foreground RoIs, and predicts for the final detections.

    docs/extending.md has an example.
    """

    max_rois: int | None = None  # if set, the branch learns from at most this many RoIs of an image

    def learns_from(self, gt: PaddedInstances) -> Tensor:
        """Return a mask `[B, G]` of the objects that have the labels that this branch needs."""
        return gt.valid

    @abstractmethod
    def losses(self, features: Features, rois: Tensor, objects: PaddedInstances) -> dict[str, Tensor]:
        """Return this branch's scalar losses by name.

        Args:
            features: The feature maps to pool from.
            rois: `[B, F, 4]`, the sampled foreground RoIs.
            objects: `[B, F]`, the object that each RoI is matched to. `objects.valid` is False for padding.
        """

    @abstractmethod
    def predict(self, features: Features, detections: PaddedInstances) -> PaddedInstances:
        """Return the `detections` `[B, D]` with the fields that this branch adds or changes."""


def branch_losses(
    branches: Iterable[Any], features: Features, targets: RoiTargets, gt: PaddedInstances, limit: int
) -> dict[str, Tensor]:
    """Return the losses of all `branches` on the foreground RoIs, of which an image has at most `limit`."""
    terms: dict[str, Tensor] = {}
    for branch in branches:
        usable = (targets.classes > 0) & branch.learns_from(gt).gather(1, targets.object_index)
        # The sampler has already put the RoIs in a random order, so the first ones are a random sample.
        index, valid = top_k(torch.zeros_like(targets.classes), usable, min(limit, branch.max_rois or limit))
        if index.device.type == "cpu" and not torch.compiler.is_compiling():
            index, valid = trimmed(index, valid)  # a CPU has nothing to wait for, so it skips the padding
        objects = gt.take(targets.object_index.gather(1, index), valid)
        terms |= branch.losses(features, boxes.take(targets.rois, index), objects)
    return terms


def branch_predictions(
    head: nn.Module, features: Features, detections: PaddedInstances, image_sizes: Tensor
) -> PaddedInstances:
    """Return the `detections` after every branch inside `head` has predicted for them, best first."""
    for branch in head.modules():
        if isinstance(branch, RoIBranch):
            detections = branch.predict(features, detections)
            detections = detections.replace(boxes=boxes.clip(detections.boxes, image_sizes))
            order, valid = top_k(detections.scores, detections.valid, detections.valid.shape[1])
            detections = detections.take(order, valid)
    return detections
