"""The box coder, which converts between boxes and the deltas that a head predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from frcnn.structures.batch import constant
from frcnn.structures.boxes import TINY, centre_form

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() of an untrained head's output finite


class BoxCoder(Protocol):
    """What the stages and heads need from a box coder. All arguments are `[..., 4]`, and they broadcast."""

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Return the deltas that move each reference, which is an anchor or a RoI, onto its box."""

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Return the float32 boxes that result from moving each reference by its deltas."""


@dataclass(frozen=True)
class DeltaCoder:
    """The box coder of R-CNN: `dx, dy` shift the centre, and `dw, dh` are the logs of the size ratios.

    Args:
        weights: The factors that multiply `dx, dy, dw, dh`, or None for unweighted deltas.

    Example:
        >>> box, anchor = torch.tensor([5.0, 0, 15, 10]), torch.tensor([0.0, 0, 10, 10])
        >>> DeltaCoder(weights=(10, 10, 5, 5)).encode(box, anchor).tolist()
        [5.0, 0.0, 0.0, 0.0]
    """

    weights: Sequence[float] | None = None

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        (centres, sizes), (from_centres, from_sizes) = centre_form(boxes), centre_form(references)
        from_sizes = from_sizes.clamp(min=TINY)
        shifts, log_scales = (centres - from_centres) / from_sizes, (sizes.clamp(min=TINY) / from_sizes).log()
        deltas = torch.cat([shifts, log_scales], dim=-1)
        return deltas * constant(self.weights, deltas.device, deltas.dtype) if self.weights else deltas

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        deltas = deltas.float()
        if self.weights:
            deltas = deltas / constant(self.weights, deltas.device, torch.float32)
        shifts, log_scales = deltas.split(2, dim=-1)
        from_centres, from_sizes = centre_form(references)
        centres = from_centres + shifts * from_sizes
        half_sizes = from_sizes * log_scales.clamp(max=MAX_LOG_SCALE).exp() / 2
        return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)


ANCHOR_CODER = DeltaCoder()  # the deltas from an anchor are unweighted, as in the paper
