"""The box coder for rotated boxes.

Inside the RoI head, a rotated box is `x1, y1, x2, y2, angle`: an upright box that is turned clockwise about
its centre, by an angle in radians. A box of four numbers has the angle 0.

One rectangle can be written in four such ways, so a loss on the angle would jump where the angle wraps. The
seven deltas here depend only on the rectangle, and change smoothly with it:

- Two deltas shift the centre along the sides of the RoI, as `dx, dy` do for upright boxes.
- Three are the logarithm of the box's covariance matrix, in coordinates where the RoI is a unit square. They
  give the box's size, and how far and in which direction it is stretched.
- Two are the cosine and sine of four times the angle. A square's covariance has no direction, so these give
  the angle of a square.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from frcnn.structures import rotated
from frcnn.structures.batch import constant
from frcnn.structures.box_coder import MAX_LOG_SCALE
from frcnn.structures.boxes import TINY, centre_form

NUM_DELTAS = 7
# In decoding, the last two deltas count as much as the covariance does when the sides' ratio is about 1.4.
SQUARE_ANGLE_WEIGHT = 0.1


def to_corners(boxes: Tensor) -> Tensor:
    """Return the corners `[..., 4, 2]` of the boxes `[..., 4 or 5]`."""
    return rotated.from_sides(*_sides(boxes))


def from_corners(corners: Tensor) -> Tensor:
    """Return the rectangles `[..., 4, 2]` as boxes `[..., 5]`."""
    return _box(*rotated.to_sides(corners))


@dataclass(frozen=True)
class RotatedCoder:
    """Converts between rotated boxes and deltas. Deltas of zero leave the RoI as it is.

    Args:
        weights: The factors on `dx, dy, dw, dh` of an upright box. They are used for the centre and the
            covariance.
    """

    weights: Sequence[float]

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Return the deltas `[..., 7]` that move each reference onto its box."""
        (centres, sizes, angles), (from_centres, from_sizes, from_angles) = _sides(boxes), _sides(references)
        angles, sizes, from_sizes = angles - from_angles, sizes.clamp(min=TINY), from_sizes.clamp(min=TINY)
        shifts = rotated.turned(centres - from_centres, -from_angles) / from_sizes

        # Each row of `sides` is a side of the box as a vector. The covariance is the sum of their squares.
        sides = rotated.turned(torch.diag_embed(sizes), angles[..., None]) / from_sizes[..., None, :]
        x, y = sides.unbind(-1)
        mean, direction = _split_covariance(x.square().sum(-1), (x * y).sum(-1), y.square().sum(-1))
        log_area = (sizes / from_sizes).log().sum(-1, keepdim=True)
        stretch = _stretch(mean, direction, log_area)

        square_angle = torch.stack([(4 * angles).cos() - 1, (4 * angles).sin()], dim=-1)
        return torch.cat([shifts, log_area / 2, stretch, square_angle], dim=-1) * self._factors(shifts)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Return the float32 boxes `[..., 5]` that result from moving each reference by its deltas."""
        shifts, log_size, stretch, square_angle = (deltas.float() / self._factors(deltas)).split(
            [2, 1, 2, 2], -1
        )
        from_centres, from_sizes, from_angles = _sides(references)
        centres = from_centres + rotated.turned(shifts * from_sizes, from_angles)

        # The covariance is the exponential of the predicted matrix, scaled back to pixels.
        log_size, length = log_size.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE), _length(stretch)
        ratio, scale = length.clamp(max=MAX_LOG_SCALE).exp(), (2 * log_size).exp()
        mean = (scale * (ratio + 1 / ratio) / 2)[..., 0]
        along, across = (scale * (ratio - 1 / ratio) / 2 * stretch / length).unbind(-1)
        width, height = from_sizes.clamp(min=TINY).unbind(-1)
        mean, direction = _split_covariance(
            (mean + along) * width**2, across * width * height, (mean - along) * height**2
        )
        log_area = 2 * log_size + (width * height).log()[..., None]
        along, across = _stretch(mean, direction, log_area).unbind(-1)

        # The stretch points at twice the angle, so its square as a complex number points at four times it.
        cos, sin = square_angle.unbind(-1)
        angles = 0.25 * torch.atan2(
            2 * along * across + SQUARE_ANGLE_WEIGHT * sin,
            along**2 - across**2 + SQUARE_ANGLE_WEIGHT * (cos + 1),
        )
        log_ratio = along * (2 * angles).cos() + across * (2 * angles).sin()
        sizes = ((log_area + torch.stack([log_ratio, -log_ratio], dim=-1)) / 2).exp()
        return _box(centres, sizes, from_angles + angles)

    @property
    def units(self) -> tuple[float, ...]:
        """The factor on each of the seven deltas."""
        x, y, width, height = self.weights
        return x, y, width + height, width, height, 1, 1

    def _factors(self, like: Tensor) -> Tensor:
        return constant(self.units, like.device, torch.float32)


def _split_covariance(xx: Tensor, xy: Tensor, yy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean `[..., 1]` of a covariance's eigenvalues, and a vector `[..., 2]` for the rest of it.

    The vector's length is half the difference of the eigenvalues. Its angle is twice that of the long axis.
    """
    return (xx + yy)[..., None] / 2, torch.stack([(xx - yy) / 2, xy], dim=-1)


def _stretch(mean: Tensor, direction: Tensor, log_area: Tensor) -> Tensor:
    """Return `direction` with its length set to the log of the ratio of the long axis to the short one."""
    length = _length(direction)
    return ((mean + length).log() - log_area) * direction / length


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1, keepdim=True).sqrt().clamp(min=TINY)


def _sides(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    angles = boxes[..., 4] if boxes.shape[-1] == 5 else torch.zeros_like(boxes[..., 0])
    return *centre_form(boxes[..., :4]), angles


def _box(centres: Tensor, sizes: Tensor, angles: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2, angles[..., None]], dim=-1)
