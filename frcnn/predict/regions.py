"""Turning detections into the boxes, polygons and rotated boxes that a labelling tool shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Box
from frcnn.structures.geometry import Size, box_corners, point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import pixel_window, rasterise
from frcnn.structures.outlines import outlines
from frcnn.structures.shapes import Corners, Mask, Polygons

MIN_SIDE = 1.02  # in pixels; a thinner box could be empty once it is rounded and written as VOC
TOLERANCES = (2, 1, 0.75)  # in pixels; how far an outline may move to have fewer vertices, coarsest first
MIN_OUTLINE_IOU = 0.97  # between a mask and its simplified outline


class Region(NamedTuple):
    """One pre-label, in the image's pixels. Its numbers are rounded for a text file."""

    label: int
    name: str
    score: float
    box: Box
    shape: Polygons | Corners | None  # None for an upright box


class Prelabelled(NamedTuple):
    """An image with its pre-labels."""

    name: str  # its path below the folder of images
    height: int
    width: int
    regions: list[Region]

    @property
    def stem(self) -> str:
        """The image's name without its extension."""
        return self.name.rpartition(".")[0]


def to_regions(detections: Instances, classes: Sequence[str], image_size: Size) -> list[Region]:
    """Return a region for each detection that is more than one pixel wide and high."""
    kept = detections[(detections.boxes[:, 2:] - detections.boxes[:, :2]).min(axis=1) > MIN_SIDE]
    regions = []
    for index, (label, score) in enumerate(zip(kept.labels.tolist(), kept.scores.tolist(), strict=True)):
        box = kept.boxes[index].astype(float)
        shape: Polygons | Corners | None = None
        if kept.corners is not None:
            shape = Corners(kept.corners[index].astype(float).round(3))
        elif kept.shapes is not None:
            # An empty mask becomes the outline of its box, because YOLO cannot mix boxes with polygons.
            parts = simple_outlines(kept.shapes[index], image_size) or [box_corners(box)]
            shape = Polygons(tuple(part.round(2) for part in parts))
            box = point_bounds(np.concatenate(parts))
        x1, y1, x2, y2 = (round(value, 2) for value in box.tolist())
        regions.append(Region(label, classes[label], round(score, 4), (x1, y1, x2, y2), shape))
    return regions


def simple_outlines(mask: Mask, image_size: Size) -> list[np.ndarray]:
    """Return a polygon for each part of a mask, with few enough vertices to be corrected by hand.

    A small or thin mask, which fewer vertices would distort, keeps its exact outline.
    """
    window = pixel_window(mask, image_size)
    pixels = rasterise(mask, window)
    for tolerance in TOLERANCES if pixels.any() else ():
        parts = outlines(mask, tolerance)
        filled = rasterise(Polygons(tuple(parts)), window)
        if (filled & pixels).sum() >= MIN_OUTLINE_IOU * (filled | pixels).sum():
            return parts
    return outlines(mask)
