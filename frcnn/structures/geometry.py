"""The one geometric transform, which moves boxes and every other shape.

It serves EXIF rotation, crops, resizing, flips, turns, mosaics and tiles. Points are `x, y` in continuous
pixels, and a size is `height, width`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]  # height, width
Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in whole pixels

# For each EXIF orientation code: whether the axes are swapped, and then whether x and y are reversed.
EXIF_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class GeometricTransform:
    """An affine transform. Unless it rotates freely, it maps a point to `(point - origin) * scale + offset`.

    Example:
        >>> crop = GeometricTransform.crop_and_resize(window=(10, 10, 30, 30), size=(40, 40))
        >>> crop.move_boxes(np.array([[10.0, 15, 20, 30]])).tolist()
        [[0.0, 10.0, 20.0, 40.0]]
    """

    swap_axes: bool = False  # x and y change places before anything else happens
    origin: tuple[float, float] = (0, 0)
    scale: tuple[float, float] = (1, 1)  # a negative factor flips its axis
    offset: tuple[float, float] = (0, 0)
    shear: tuple[float, float] = (0, 0)  # what one unit of y adds to x, and what one unit of x adds to y

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "GeometricTransform":
        """Return the transform whose `matrix` property equals `matrix`."""
        (xx, xy, x), (yx, yy, y) = matrix[:2].tolist()
        return cls(scale=(xx, yy), shear=(xy, yx), offset=(x, y))

    @classmethod
    def rotation(cls, degrees: float, centre: Sequence[float]) -> "GeometricTransform":
        """Return the transform that rotates clockwise on screen about the point `centre`."""
        (cos, sin), (x, y) = cos_sin(degrees), centre
        return cls(origin=(x, y), scale=(cos, cos), shear=(-sin, sin), offset=(x, y))

    @classmethod
    def crop_and_resize(cls, window: Sequence[float], size: Sequence[float]) -> "GeometricTransform":
        """Return the transform that cuts out the box `window` and resizes it to `size`."""
        (x1, y1, x2, y2), (height, width) = window, size
        return cls(origin=(x1, y1), scale=(width / (x2 - x1), height / (y2 - y1)))

    @classmethod
    def flip(cls, size: Sequence[float], horizontal: bool, vertical: bool) -> "GeometricTransform":
        """Return the transform that mirrors an image of `size`."""
        height, width = size
        return cls(
            scale=(-1 if horizontal else 1, -1 if vertical else 1),
            offset=(width if horizontal else 0, height if vertical else 0),
        )

    @classmethod
    def exif_rotation(cls, orientation: int, upright_size: Sequence[float]) -> "GeometricTransform":
        """Return the transform from an image as its file stores it to the image as a viewer shows it."""
        swap_axes, horizontal, vertical = EXIF_ORIENTATIONS[orientation]
        flip = cls.flip(upright_size, horizontal, vertical)
        return cls(swap_axes=swap_axes, scale=flip.scale, offset=flip.offset)

    @property
    def mirrors(self) -> bool:
        """Whether a clockwise outline becomes a counter-clockwise one."""
        return self.swap_axes != (self._determinant < 0)

    @property
    def area_factor(self) -> float:
        """The factor by which the transform multiplies an area."""
        return abs(self._determinant)

    @property
    def _determinant(self) -> float:
        return self.scale[0] * self.scale[1] - self.shear[0] * self.shear[1]

    @property
    def matrix(self) -> np.ndarray:
        """The `[3, 3]` matrix that maps the column `x, y, 1`."""
        (xx, yy), (xy, yx), (left, top) = self.scale, self.shear, self.origin
        x, y = self.offset[0] - xx * left - xy * top, self.offset[1] - yx * left - yy * top
        rows = [(xy, xx, x), (yy, yx, y)] if self.swap_axes else [(xx, xy, x), (yx, yy, y)]
        return np.array([*rows, (0, 0, 1)], float)

    def move_points(self, points: np.ndarray) -> np.ndarray:
        """Return the points `[..., 2]` after the transform."""
        relative = (points[..., ::-1] if self.swap_axes else points) - self.origin
        moved = relative * self.scale + self.offset
        return moved + relative[..., ::-1] * self.shear if any(self.shear) else moved

    def move_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return the boxes `[..., 4]` after the transform. A rotation gives their upright bounds."""
        if any(self.shear):
            return point_bounds(self.move_points(box_corners(boxes)))
        corners = self.move_points(boxes.reshape(*boxes.shape[:-1], 2, 2))
        if min(self.scale) < 0:
            corners = np.where(np.less(self.scale, 0), corners[..., ::-1, :], corners)
        return corners.reshape(boxes.shape)

    def inverse(self) -> "GeometricTransform":
        """Return the transform that undoes this one."""
        if any(self.shear):
            return self.from_matrix(np.linalg.inv(self.matrix))
        x, y = (1, 0) if self.swap_axes else (0, 1)
        return GeometricTransform(
            swap_axes=self.swap_axes,
            origin=(self.offset[x], self.offset[y]),
            scale=(1 / self.scale[x], 1 / self.scale[y]),
            offset=(self.origin[x], self.origin[y]),
        )

    def then(self, other: "GeometricTransform") -> "GeometricTransform":
        """Return one transform that applies this one first and `other` second."""
        if any(self.shear) or any(other.shear):
            return self.from_matrix(other.matrix @ self.matrix)
        x, y = (1, 0) if other.swap_axes else (0, 1)
        offset_x, offset_y = other.move_points(np.array(self.offset, float)).tolist()
        return GeometricTransform(
            swap_axes=self.swap_axes != other.swap_axes,
            origin=(self.origin[x], self.origin[y]),
            scale=(self.scale[x] * other.scale[0], self.scale[y] * other.scale[1]),
            offset=(offset_x, offset_y),
        )


IDENTITY = GeometricTransform()


def box_corners(boxes: np.ndarray) -> np.ndarray:
    """Return the corners `[..., 4, 2]` of upright boxes, clockwise on screen from the top left."""
    return boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def point_bounds(points: np.ndarray) -> np.ndarray:
    """Return the upright box `[..., 4]` around each set of points in `[..., P, 2]`."""
    return np.concatenate([points.min(-2), points.max(-2)], axis=-1)


def cos_sin(degrees: float) -> tuple[float, float]:
    """Return the cosine and the sine, rounded so that right angles give exact values."""
    return round(math.cos(math.radians(degrees)), 12), round(math.sin(math.radians(degrees)), 12)
