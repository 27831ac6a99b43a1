"""Arithmetic on polygons that are arrays `[P, 2]`: their areas, cutting them, and rectangles around them."""

from collections.abc import Sequence

import numpy as np

from frcnn.structures.geometry import box_corners, point_bounds


def polygon_area(polygon: np.ndarray) -> float:
    """Return the area of a polygon that does not cross itself."""
    x, y = (polygon - polygon[0]).T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def cut_to_window(polygon: np.ndarray, window: Sequence[float]) -> np.ndarray:
    """Return the part of a convex polygon inside the box `window`. A polygon inside is returned as it is."""
    if (polygon >= window[:2]).all() and (polygon <= window[2:]).all():
        return polygon
    for axis, limit, sign in zip((0, 1, 0, 1), window, (1, 1, -1, -1), strict=True):
        depths = (polygon[:, axis] - limit) * sign
        if (depths < 0).any():
            following, next_depths = np.roll(polygon, -1, axis=0), np.roll(depths, -1)
            crosses = depths * next_depths < 0
            shares = depths / np.where(crosses, depths - next_depths, 1)
            crossings = polygon + shares[:, None] * (following - polygon)
            polygon = np.stack([polygon, crossings], axis=1)[np.column_stack([depths >= 0, crosses])]
    return polygon


def rectangles_around(points: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return the rectangles `[..., 4, 2]` around `points` `[..., P, 2]`, at the angles of the boxes `like`.

    `like` is `[..., 4, 2]` and clockwise. Its longer side gives the angle, so it may be slightly skewed.
    """
    along, across = (_complex(like[..., corner, :] - like[..., 0, :]) for corner in (1, 3))
    direction = np.exp(1j * np.angle(np.where(abs(along) >= abs(across), along, across / 1j)))[..., None]
    upright = point_bounds(_pairs(_complex(points) / direction))  # dividing complex numbers rotates them
    return _pairs(_complex(box_corners(upright)) * direction)


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]


def _pairs(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)
