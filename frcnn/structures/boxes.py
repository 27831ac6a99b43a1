"""Arithmetic on boxes that are tensors.

A box is float32 `x1, y1, x2, y2` in continuous pixels, with no +1. A size is `height, width`.
Every function accepts leading batch dimensions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

TINY = 1e-6  # the lowest value that a side or an area is given before dividing by it

# A function like `iou`. It takes boxes `[..., N, 4]` and `[..., M, 4]`, and returns a new tensor
# `[..., N, M]` that says how well each pair overlaps, from 0 to 1.
Overlap = Callable[[Tensor, Tensor], Tensor]


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the area `[..., N, M]` shared by each pair of boxes from `[..., N, 4]` and `[..., M, 4]`."""
    ax1, ay1, ax2, ay2 = a[..., :, None, :].unbind(-1)
    bx1, by1, bx2, by2 = b.mT.contiguous()[..., None, :, :].unbind(-2)
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    return width.mul_(height)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection over union `[..., N, M]` of each pair. An empty box always has IoU 0."""
    shared = intersection(a, b)
    union = (area(a)[..., :, None] + area(b)[..., None, :]).sub_(shared)
    return shared.div_(union.clamp_(min=TINY))


def paired_iou(a: Tensor, b: Tensor, generalised: bool = False) -> Tensor:
    """Return the differentiable IoU or GIoU of each box in `a` with the box at the same index in `b`."""
    larger, smaller = torch.maximum(a, b), torch.minimum(a, b)
    width, height = (smaller[..., 2:] - larger[..., :2]).clamp(min=0).unbind(-1)
    shared = width * height
    union = (area(a) + area(b) - shared).clamp(min=TINY)
    if not generalised:
        return shared / union
    width, height = (larger[..., 2:] - smaller[..., :2]).unbind(-1)
    return shared / union + union / (width * height).clamp(min=TINY) - 1


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return the boxes `[B, N, 4]` clipped to their images, whose sizes are `image_sizes` `[B, 2]`."""
    limits = image_sizes.flip(-1).repeat(1, 2)[:, None]
    return torch.minimum(boxes.clamp(min=0), limits)


def larger_than(boxes: Tensor, side: float) -> Tensor:
    """Return whether each box is both wider and taller than `side`. A box with a NaN is not."""
    return ((boxes[..., 2:] - boxes[..., :2]) > side).all(dim=-1)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Return the rows at `index` `[B, K]`. `rows` is `[B, N, D]`, or `[N, D]` if all images share it."""
    rows = rows[None] if rows.ndim == 2 else rows  # OpenVINO drops an `expand` that only adds an axis
    return rows.expand(index.shape[0], -1, -1).gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


def centre_form(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres `x, y` and the sides `width, height` of the boxes."""
    low, high = boxes.split(2, dim=-1)
    return (low + high) / 2, high - low
