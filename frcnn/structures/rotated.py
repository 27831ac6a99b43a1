"""Arithmetic on rotated boxes that are tensors.

A rotated box is its four corners `[..., 4, 2]`, as `x, y`. The corners may start anywhere and run either way.
Every function is made of plain tensor operations, so it is differentiable and can be exported.
"""

import torch
from torch import Tensor

from frcnn.structures.batch import constant
from frcnn.structures.boxes import TINY


def area(polygons: Tensor) -> Tensor:
    """Return the area of each polygon in `[..., V, 2]`."""
    vertices = polygons - polygons[..., :1, :]  # small coordinates keep the products precise
    return _cross(vertices, _following(vertices)).sum(-1).abs() / 2


def bounds(corners: Tensor) -> Tensor:
    """Return the upright box `[..., 4]` around each rotated box."""
    return torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)


def from_sides(centres: Tensor, sizes: Tensor, angles: Tensor) -> Tensor:
    """Return the corners, clockwise on screen, of upright boxes that are turned about their centres.

    Args:
        centres: `[..., 2]`, as `x, y`.
        sizes: `[..., 2]`, the width and height before turning.
        angles: `[...]`, clockwise on screen, in radians.
    """
    signs = constant(((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)), sizes.device, sizes.dtype)
    return centres[..., None, :] + turned(signs * sizes[..., None, :], angles[..., None])


def to_sides(corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the arguments of `from_sides`. The width is the side from the first corner to the second."""
    first, second, _, last = corners.unbind(-2)
    along, across = second - first, last - first
    sizes = torch.stack([along, across], dim=-2).square().sum(-1).sqrt()
    # Both sides count toward the angle, because the direction of a sliver's short side is imprecise.
    sign = _cross(along, across).sign()
    x, y = along[..., 0] + sign * across[..., 1], along[..., 1] - sign * across[..., 0]
    return corners.mean(-2), sizes, torch.atan2(y, x)


def turned(vectors: Tensor, angles: Tensor) -> Tensor:
    """Return the `vectors` `[..., 2]` turned clockwise on screen by the `angles` `[...]`, in radians."""
    (x, y), cos, sin = vectors.unbind(-1), angles.cos(), angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def iou(polygons: Tensor, rectangles: Tensor) -> Tensor:
    """Return the IoU `[..., N, M]` of each pair from `[..., N, V, 2]` and `[..., M, 4, 2]`."""
    return paired_iou(polygons[..., :, None, :, :], rectangles[..., None, :, :, :])


def paired_iou(polygons: Tensor, rectangles: Tensor) -> Tensor:
    """Return the exact IoU of each polygon `[..., V, 2]` with the rotated box at the same index.

    A polygon may be a rotated box, or any other outline that does not cross itself. An empty box has IoU 0.

    Example:
        >>> square = torch.tensor([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> diamond = torch.tensor([[1.0, 0], [2, 1], [1, 2], [0, 1]])
        >>> paired_iou(square, diamond).item()
        0.5
    """
    shared = intersection(polygons, rectangles)
    return (shared / (area(polygons) + area(rectangles) - shared).clamp(min=TINY)).clamp(max=1)


def intersection(polygons: Tensor, rectangles: Tensor) -> Tensor:
    """Return the area that each polygon shares with the rotated box at the same index.

    In coordinates where the box is the unit square, clamping the polygon's outline to that square gives the
    outline of the shared region. By Green's theorem, its area is the integral of x dy along the outline. No
    crossing points are found or sorted, so coinciding edges and corners need no special case.
    """
    origin = rectangles[..., :1, :]
    along, across = rectangles[..., 1:2, :] - origin, rectangles[..., 3:, :] - origin
    signed_area, vertices = _cross(along, across), polygons - origin
    x, y = (_cross(vertices, across) / _nonzero(signed_area), _cross(along, vertices) / _nonzero(signed_area))
    next_x, next_y = (torch.cat([each[..., 1:], each[..., :1]], dim=-1) for each in (x, y))

    # Only the part of an edge with y between 0 and 1 adds to the integral.
    enter, leave = _span_inside(y, next_y)
    height = next_y.clamp(0, 1) - y.clamp(0, 1)
    start, end = x + enter * (next_x - x), x + leave * (next_x - x)
    # Along that part, the clamped x is first constant, then changes linearly, and is then constant again.
    enter, leave = _span_inside(start, end)
    start, end = start.clamp(0, 1), end.clamp(0, 1)
    mean_x = end + (start - end) * (enter + leave) / 2
    return ((mean_x * height).sum(-1) * signed_area[..., 0]).abs()


def _span_inside(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shares of the way from `start` to `end` at which a value enters and leaves 0 to 1."""
    length = _nonzero(end - start)
    return ((start.clamp(0, 1) - start) / length).clamp(0, 1), ((end.clamp(0, 1) - start) / length).clamp(
        0, 1
    )


def _nonzero(divisors: Tensor) -> Tensor:
    """Return the divisors with 1 in place of 0. Callers multiply such a quotient by that same 0."""
    return divisors.masked_fill(divisors.abs() < 1e-12, 1)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _following(vertices: Tensor) -> Tensor:
    return torch.cat([vertices[..., 1:, :], vertices[..., :1, :]], dim=-2)
