"""What an inference pass let through at each step, kept so that a missed object can be followed.

B images, K boxes at a step, C candidates for detection.
"""

from typing import NamedTuple

from torch import Tensor

from frcnn.structures.padded import PaddedInstances


class Survivors(NamedTuple):
    boxes: Tensor  # [B, K, 4]
    alive: Tensor  # [B, K]


class Filtered(NamedTuple):
    """The detection layer's work."""

    candidates: PaddedInstances  # [B, C], clipped and in no order
    confident: Tensor  # [B, C] over the score threshold
    survives_nms: Tensor  # [B, C]
    detections: PaddedInstances


class Trace(NamedTuple):
    steps: dict[str, Survivors]  # the steps that know no classes, in order
    origins: Tensor  # [B, C, 4] the box that each candidate was refined from
    filtered: Filtered
