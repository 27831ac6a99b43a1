"""Box arithmetic.

A box is float32 `x1, y1, x2, y2` in continuous pixels, with no +1. A size is `height, width`.
Every function accepts leading batch dimensions.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() of an untrained head's output finite
TINY = 1e-6


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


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


def encode(boxes: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The deltas `dx, dy, dw, dh` that move each reference onto its box."""
    x, y, w, h = _centre_form(boxes)
    ref_x, ref_y, ref_w, ref_h = _centre_form(references)
    ref_w, ref_h = ref_w.clamp(min=TINY), ref_h.clamp(min=TINY)
    deltas = (
        (x - ref_x) / ref_w,
        (y - ref_y) / ref_h,
        (w.clamp(min=TINY) / ref_w).log(),
        (h.clamp(min=TINY) / ref_h).log(),
    )
    return torch.stack([offset * weight for offset, weight in zip(deltas, weights, strict=True)], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The inverse of `encode`. Half-precision deltas are widened first."""
    dx, dy, dw, dh = (d / weight for d, weight in zip(deltas.float().unbind(-1), weights, strict=True))
    ref_x, ref_y, ref_w, ref_h = _centre_form(references)
    x, y = ref_x + dx * ref_w, ref_y + dy * ref_h
    half_w = ref_w * dw.clamp(max=MAX_LOG_SCALE).exp() / 2
    half_h = ref_h * dh.clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.stack([x - half_w, y - half_h, x + half_w, y + half_h], dim=-1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Cut boxes `[B, N, 4]` to their own image, of `image_sizes` `[B, 2]`."""
    limits = image_sizes.flip(-1).repeat(1, 2)[:, None]
    return torch.minimum(boxes.clamp(min=0), limits)


def larger_than(boxes: Tensor, side: float) -> Tensor:
    """Whether both sides exceed `side`. False for a box with a NaN."""
    return ((boxes[..., 2:] - boxes[..., :2]) > side).all(dim=-1)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Pick `index` `[B, K]` from each image's `rows` `[B, N, D]`, or from shared `rows` `[N, D]`."""
    return rows.expand(index.shape[0], -1, -1).gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


def _centre_form(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
