"""The outlines of shapes as polygons, and the smallest rotated rectangles around them."""

from collections.abc import Sequence

import cv2
import numpy as np

from frcnn.structures import rle
from frcnn.structures.convex import rectangles_around
from frcnn.structures.geometry import box_corners
from frcnn.structures.instances import Instances
from frcnn.structures.shapes import Mask, Shape

NO_POINTS = np.zeros((0, 2))


def outlines(shape: Shape, tolerance: float = 0) -> list[np.ndarray]:
    """Return one polygon `[P, 2]` for each separate part of a shape. An empty mask has none.

    A mask's outline runs along the edges of its pixels. Each hole is joined to the outline around it by a cut
    of zero width, so filling the polygons gives the mask back.

    Args:
        shape: Polygons and corners are returned as they are.
        tolerance: How many pixels a mask's outline may move, in return for having fewer vertices.

    Example:
        >>> outlines(mask_from_pixels(np.ones((1, 2), bool), 5, 5))[0].tolist()
        [[5.0, 5.0], [5.0, 6.0], [7.0, 6.0], [7.0, 5.0]]
    """
    if not isinstance(shape, Mask):
        return list(shape.parts)
    pixels, left, top = rle.cropped_pixels(shape.rle)
    if not pixels.size:
        return []
    # OpenCV traces the centres of pixels. At twice the size, each centre is next to one corner of a pixel.
    doubled = pixels.view(np.uint8).repeat(2, 0).repeat(2, 1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings: dict[int, list[np.ndarray]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3].tolist(), strict=True)):
        ring = _simplified((contour[:, 0] + 1) // 2, tolerance) + np.array([left, top], float)
        rings.setdefault(index if parent < 0 else parent, []).append(ring)
    return [shape.placement.move_points(_joined(part)) for part in rings.values()]


def single_outline(shape: Shape, tolerance: float = 0) -> np.ndarray:
    """Return the `outlines` of a shape as one polygon `[P, 2]`, with its parts joined by zero-width cuts."""
    return _joined(outlines(shape, tolerance) or [NO_POINTS])


def convex_hull(shape: Shape | np.ndarray) -> np.ndarray:
    """Return the vertices `[P, 2]` of the convex hull of a shape, or of points `[P, 2]`."""
    if isinstance(shape, Mask):
        pixels, left, top = rle.cropped_pixels(shape.rle)
        if not pixels.size:
            return NO_POINTS
        rows = np.flatnonzero(pixels.any(1))
        starts, ends = pixels.argmax(1)[rows], pixels.shape[1] - pixels[:, ::-1].argmax(1)[rows]
        corners = box_corners(np.column_stack([starts + left, rows + top, ends + left, rows + top + 1]))
        return shape.placement.move_points(convex_hull(corners.reshape(-1, 2)))
    points = np.asarray(shape if isinstance(shape, np.ndarray) else np.concatenate(shape.parts), float)
    if not len(points):
        return NO_POINTS
    return points[cv2.convexHull((points - points[0]).astype(np.float32), returnPoints=False).ravel()]


def smallest_rectangle(shape: Shape | np.ndarray) -> np.ndarray:
    """Return the corners `[4, 2]` of the smallest rectangle around a shape, or around points `[P, 2]`.

    The corners run clockwise on screen. They start at the corner that is nearest to the shape's first point,
    so a rectangle keeps its first corner. A mask's rectangle starts at the top left.

    Example:
        >>> smallest_rectangle(np.array([[0, 0], [0, 2], [4, 2], [3, 0]])).tolist()
        [[0.0, 0.0], [4.0, 0.0], [4.0, 2.0], [0.0, 2.0]]
    """
    hull = convex_hull(shape)
    if len(hull) < 2:
        return np.zeros((4, 2)) + hull.sum(0)
    # One side of the smallest rectangle lies on an edge of the hull.
    edges = np.stack([hull, *[np.roll(hull, -1, axis=0)] * 2, hull], axis=1)
    candidates = rectangles_around(hull, edges)
    areas = np.square(candidates[:, 1::2] - candidates[:, :1]).sum(2).prod(1)
    upright_areas = np.ptp(candidates, axis=1).prod(1)  # of equally small ones, take the most upright
    best = np.where(areas <= areas.min() * (1 + 1e-6), upright_areas, np.inf).argmin()
    corners = candidates[best].round(9) + 0.0  # adding 0.0 turns -0.0 into 0.0
    if isinstance(shape, Mask):
        first = hull.min(0)
    else:
        first = shape[0] if isinstance(shape, np.ndarray) else shape.parts[0][0]
    return np.roll(corners, -_nearest(corners, first), axis=0)


def object_corners(objects: Instances) -> np.ndarray:
    """Return the rotated box `[N, 4, 2]` of each object.

    Objects that have `corners` keep them. Otherwise, a drawn shape gives its `smallest_rectangle`, and an
    upright box gives its own corners.
    """
    if objects.corners is not None:
        return objects.corners
    corners = box_corners(objects.boxes.astype(float))
    for index, shape in enumerate(() if objects.shapes is None else objects.shapes):
        if shape is not None:
            corners[index] = smallest_rectangle(shape)
    return corners


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a closed outline without repeated vertices, simplified by up to `tolerance` pixels."""
    ring = ring[(ring != np.roll(ring, 1, axis=0)).any(1)]
    fewer = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0] if tolerance else ring
    return fewer if len(fewer) > 3 else ring


def _joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return one polygon that goes from the first ring to each of the others, around it, and back."""
    polygon = rings[0]
    for ring in rings[1:]:
        entry = _nearest(ring, polygon[_nearest(polygon, ring.mean(0))])
        leave = _nearest(polygon, ring[entry])
        polygon = np.concatenate([polygon[: leave + 1], ring[entry:], ring[: entry + 1], polygon[leave:]])
    return polygon


def _nearest(points: np.ndarray, target: np.ndarray) -> int:
    return int(np.square(points - target).sum(1).argmin())
