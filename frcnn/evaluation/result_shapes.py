"""Reading the mask or the rotated box of one detection in a result file."""

from typing import Any

import numpy as np

from frcnn.config.fields import Task
from frcnn.data.discovery.files import number
from frcnn.data.formats.coco_rows import segmentation_shape
from frcnn.data.problems import BadFile
from frcnn.data.records import Box
from frcnn.structures.geometry import Size, point_bounds
from frcnn.structures.masks import pixel_window
from frcnn.structures.outlines import smallest_rectangle
from frcnn.structures.shapes import Corners, Mask, Shape

# The keys under which a row may hold each task's shape. Ultralytics writes a rotated box as `poly`.
SHAPE_KEYS: dict[Task, tuple[str, ...]] = {"masks": ("segmentation",), "rotated": ("corners", "poly")}
MAX_SKEW = 0.01  # the pixels by which opposite sides of a rotated box may differ, from rounding


def shape_of(row: dict[str, Any], task: Task, image_size: Size) -> Shape | None:
    """Return the shape that `task` scores, or None if the row of a COCO results file has none."""
    written = next(filter(None, map(row.get, SHAPE_KEYS.get(task, ()))), None)
    if written is None:
        return None
    return _mask(written, image_size) if task == "masks" else rotated_box(written)


def rotated_box(written: Any) -> Corners:
    """Return the rotated box of four corners. Any other quadrilateral gives the smallest box around it."""
    values = np.array(written, object).ravel()
    if len(values) != 8:
        raise BadFile("the rotated box does not have four corners", "Write x and y of each corner.")
    points = np.array([number(value, "a corner's value") for value in values]).reshape(4, 2)
    skew = np.abs(points[0] - points[1] + points[2] - points[3]).max()
    return Corners(points if skew <= MAX_SKEW else smallest_rectangle(points))


def box_around(shape: Shape, image_size: Size) -> Box:
    """Return the upright box around the part of a shape that lies inside the image."""
    if isinstance(shape, Corners):
        return tuple(point_bounds(shape.points).clip(0, image_size[::-1] * 2).tolist())
    return pixel_window(shape, image_size)


def _mask(written: Any, image_size: Size) -> Shape:
    try:
        shape = segmentation_shape(written)
    except BadFile as error:
        raise BadFile(f"the segmentation {error.cause}", "Write it as COCO's RLE or polygons.") from error
    if isinstance(shape, Mask) and tuple(shape.rle["size"]) != image_size:
        (rows, columns), (height, width) = shape.rle["size"], image_size
        raise BadFile(
            f"the mask is {columns}×{rows}, but its image is {width}×{height}",
            "Write each mask at the size of its image.",
        )
    return shape
