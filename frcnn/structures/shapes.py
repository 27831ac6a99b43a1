"""The shapes that an object can be drawn as, besides an upright box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from frcnn.structures.geometry import IDENTITY, GeometricTransform


@dataclass(frozen=True, slots=True, eq=False)
class Polygons:
    """The outline of one object. An object that is partly hidden can have several parts."""

    parts: tuple[np.ndarray, ...]  # each is [P, 2], with x and y of every vertex

    def transformed(self, transform: GeometricTransform) -> "Polygons":
        return Polygons(tuple(transform.move_points(part) for part in self.parts))

    def as_bytes(self) -> bytes:
        """Return the shape's content, to compare it or to take its checksum."""
        return b"".join(part.tobytes() for part in self.parts)


@dataclass(frozen=True, slots=True, eq=False)
class Corners:
    """A rotated box as it was drawn, which may be any quadrilateral."""

    points: np.ndarray  # [4, 2], clockwise on screen

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        """The outline, in the same form as `Polygons.parts`."""
        return (self.points,)

    def transformed(self, transform: GeometricTransform) -> "Corners":
        points = transform.move_points(self.points)
        return Corners(points[[0, 3, 2, 1]] if transform.mirrors else points)

    def as_bytes(self) -> bytes:
        return self.points.tobytes()


@dataclass(frozen=True, slots=True, eq=False)
class Mask:
    """The pixels of one object. They stay encoded, and a transform changes only where they are placed."""

    rle: Mapping[str, Any]  # COCO's run-length encoding, with the keys `size` and `counts`
    placement: GeometricTransform = IDENTITY  # from the mask's own pixels to the image's

    def transformed(self, transform: GeometricTransform) -> "Mask":
        return Mask(self.rle, self.placement.then(transform))

    def as_bytes(self) -> bytes:
        return self.rle["counts"].encode() + self.placement.matrix.tobytes()


Shape = Polygons | Corners | Mask


def shape_column(shapes: Sequence[Shape | None]) -> np.ndarray:
    """Return one shape for each object as an array, to use as `Instances.shapes`."""
    return np.fromiter(shapes, object, len(shapes))
