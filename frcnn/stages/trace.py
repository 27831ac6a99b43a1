"""The boxes that survive each filter during inference. They show which filter lost a missed object.

Shapes: B images, K boxes at a filter, C candidate detections.
"""

from typing import NamedTuple

from torch import Tensor

from frcnn.structures.padded import PaddedInstances


class Survivors(NamedTuple):
    """The boxes at one filter, and a mask of those that passed it."""

    boxes: Tensor  # [B, K, 4]
    alive: Tensor  # [B, K]


class Filtered(NamedTuple):
    """The result of the detection layer: the final detections, and what happened to each candidate."""

    candidates: PaddedInstances  # [B, C], clipped and in no order
    confident: Tensor  # [B, C] above the score threshold
    survives_nms: Tensor  # [B, C]
    detections: PaddedInstances


class Trace(NamedTuple):
    """The record of one inference pass."""

    steps: dict[str, Survivors]  # the filters that come before classification, in order
    origins: Tensor  # [B, C, 4] the box that each candidate was refined from
    filtered: Filtered
