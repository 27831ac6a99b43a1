"""Box arithmetic.

A box is float32 `x1, y1, x2, y2` in continuous pixels, with no +1. A size is `height, width`.
Every function accepts leading batch dimensions.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.structures.batch import constant

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() of an untrained head's output finite
TINY = 1e-6


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area shared by each pair: `[..., N, 4]` and `[..., M, 4]` give `[..., N, M]`."""
    ax1, ay1, ax2, ay2 = a[..., :, None, :].unbind(-1)
    bx1, by1, bx2, by2 = b.mT.contiguous()[..., None, :, :].unbind(-2)
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    return width.mul_(height)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of each pair, `[..., N, M]`. An empty box has IoU 0 with everything."""
    shared = intersection(a, b)
    union = (area(a)[..., :, None] + area(b)[..., None, :]).sub_(shared)
    return shared.div_(union.clamp_(min=TINY))


def paired_iou(a: Tensor, b: Tensor, generalised: bool = False) -> Tensor:
    """The IoU or GIoU of each box of `a` with the same one of `b`, `[...]`. It can be differentiated."""
    larger, smaller = torch.maximum(a, b), torch.minimum(a, b)
    width, height = (smaller[..., 2:] - larger[..., :2]).clamp(min=0).unbind(-1)
    shared = width * height
    union = (area(a) + area(b) - shared).clamp(min=TINY)
    if not generalised:
        return shared / union
    width, height = (larger[..., 2:] - smaller[..., :2]).unbind(-1)
    return shared / union + union / (width * height).clamp(min=TINY) - 1


def encode(boxes: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The deltas `dx, dy, dw, dh` that move each reference onto its box."""
    (centres, sizes), (from_centres, from_sizes) = centre_form(boxes), centre_form(references)
    from_sizes = from_sizes.clamp(min=TINY)
    deltas = torch.cat(
        [(centres - from_centres) / from_sizes, (sizes.clamp(min=TINY) / from_sizes).log()], -1
    )
    return deltas * constant(weights, deltas.device, deltas.dtype)


def decode(deltas: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The inverse of `encode`. Half-precision deltas are widened first."""
    shifts, log_scales = (deltas.float() / constant(weights, deltas.device, torch.float32)).split(2, dim=-1)
    from_centres, from_sizes = centre_form(references)
    centres = from_centres + shifts * from_sizes
    halves = from_sizes * log_scales.clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Cut boxes `[B, N, 4]` to their own image, of `image_sizes` `[B, 2]`."""
    limits = image_sizes.flip(-1).repeat(1, 2)[:, None]
    return torch.minimum(boxes.clamp(min=0), limits)


def larger_than(boxes: Tensor, side: float) -> Tensor:
    """Whether both sides exceed `side`. False for a box with a NaN."""
    return ((boxes[..., 2:] - boxes[..., :2]) > side).all(dim=-1)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Pick `index` `[B, K]` from each image's `rows` `[B, N, D]`, or from shared `rows` `[N, D]`."""
    rows = rows[None] if rows.ndim == 2 else rows  # OpenVINO drops an `expand` that only adds an axis
    return rows.expand(index.shape[0], -1, -1).gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


def centre_form(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The centres `x, y` and the sides `width, height`."""
    low, high = boxes.split(2, dim=-1)
    return (low + high) / 2, high - low
