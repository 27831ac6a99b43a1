"""The training targets of a sample: its boxes, and its masks or rotated boxes."""

import math

import cv2
import numpy as np

from frcnn.config.fields import Task
from frcnn.data.loader.transforms import TransformedSample
from frcnn.structures.convex import cut_to_window, polygon_area, rectangles_around
from frcnn.structures.geometry import GeometricTransform, box_corners, point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import cut_shape, rasterise
from frcnn.structures.outlines import convex_hull
from frcnn.structures.shapes import Shape

MIN_VISIBLE = 0.3  # an object becomes an ignored region if a crop shows less than this share of it
WHOLE = 0.999  # an object counts as not cut if a crop shows at least this share of it
MASK_SIDE = 56  # the cells along each side of a mask target


def sample_targets(sample: TransformedSample, with_difficult: bool, task: Task) -> Instances:
    """Return the `sample_objects`, with `box_masks` and `has_mask` or with `corners` if the task has them."""
    objects = sample_objects(sample.for_task(task), with_difficult)
    if task != "masks":
        return objects
    masks, has_mask = np.zeros((len(objects), MASK_SIDE, MASK_SIDE), np.uint8), np.zeros(len(objects), bool)
    for index, shape in enumerate(() if objects.shapes is None else objects.shapes):
        if shape is not None:
            masks[index], has_mask[index] = coverage(shape, objects.boxes[index].tolist()), True
    return objects.replace(box_masks=masks, has_mask=has_mask)


def coverage(shape: Shape, box: list[float]) -> np.ndarray:
    """Return how much the shape covers each cell of a grid over `box`, from 0 to 255.

    The shape is sampled at least twice in each cell and at least once in each pixel, along both axes.
    """
    width, height = (MASK_SIDE * max(2, math.ceil((box[i + 2] - box[i]) / MASK_SIDE)) for i in (0, 1))
    stretched = shape.transformed(GeometricTransform.crop_and_resize(box, (height, width)))
    samples = rasterise(stretched, (0, 0, width, height)).view(np.uint8) * np.uint8(255)
    return cv2.resize(samples, (MASK_SIDE, MASK_SIDE), interpolation=cv2.INTER_AREA)


def sample_objects(sample: TransformedSample, with_difficult: bool) -> Instances:
    """Return the training objects in the pixels of the sample, from all images of its mosaic.

    An object that is mostly cut off becomes an ignored region.
    """
    parts = []
    for piece in sample.pieces:
        objects = piece.record.training_objects(with_difficult)
        is_upright = not sample.degrees and objects.corners is None
        parts.append(
            _cut_boxes(objects, piece, sample) if is_upright else _cut_outlines(objects, piece, sample)
        )
    objects = Instances.concatenate(parts)
    return objects.replace(
        boxes=objects.boxes.astype(np.float32), ignore_boxes=objects.ignore_boxes.astype(np.float32)
    )


def _cut_boxes(objects: Instances, piece: TransformedSample, sample: TransformedSample) -> Instances:
    """Move an image's upright boxes into the sample, and cut them to the image's `piece` of the mosaic."""
    height, width = piece.size
    whole = objects.transformed(piece.crop)
    cut = whole.clipped((0, 0, width, height))
    visible = _areas(cut.boxes) / np.maximum(_areas(whole.boxes), 1e-12)
    return _mostly_visible(cut, visible).transformed(piece.into_mosaic.then(sample.turn))


def _cut_outlines(objects: Instances, piece: TransformedSample, sample: TransformedSample) -> Instances:
    """Move an image's objects into the sample, and fit each box to the visible part of the object's outline.

    A rotated box that is cut becomes the rectangle, at the same angle, around its visible part.
    """
    objects = objects[_areas(objects.clipped(piece.window).boxes) > 0]
    placement = piece.crop.then(piece.into_mosaic).then(sample.turn)
    image, frame = (0, 0, piece.record.width, piece.record.height), (0, 0, *sample.extent[::-1])
    moved = objects.clipped(piece.window).transformed(placement)
    boxes, visible = moved.boxes.copy(), np.zeros(len(objects))
    corners = None if moved.corners is None else rectangles_around(moved.corners, moved.corners)
    for index, outline in enumerate(_convex_outlines(objects)):
        in_image = cut_to_window(outline, image)
        in_window = cut_to_window(in_image, piece.window)
        shown = cut_to_window(placement.move_points(in_window), frame)
        if len(shown) < 3:
            continue
        visible[index] = polygon_area(shown) / max(polygon_area(in_image) * placement.area_factor, 1e-12)
        boxes[index] = point_bounds(shown)
        if corners is not None and visible[index] < WHOLE:
            corners[index] = rectangles_around(shown, corners[index])
        if in_window is not in_image and moved.shapes is not None and objects.shapes[index] is not None:
            # A rotated window's edge can cross the box, so cutting the box does not cut the shape.
            moved.shapes[index] = cut_shape(objects.shapes[index], piece.window).transformed(placement)
    if corners is not None:
        boxes = point_bounds(corners)
    ignored = objects.clipped(piece.window).ignore_boxes
    ignored = placement.move_boxes(ignored[_areas(ignored) > 0])
    return _mostly_visible(
        moved.replace(boxes=boxes, corners=corners, ignore_boxes=ignored).clipped(frame), visible
    )


def _convex_outlines(objects: Instances) -> list[np.ndarray]:
    """Return each object's rotated box, or else the hull of its drawn shape, or else its upright box."""
    if objects.corners is not None:
        return list(objects.corners)
    outlines = list(box_corners(objects.boxes.astype(float)))
    for index, shape in enumerate(() if objects.shapes is None else objects.shapes):
        if shape is not None and len(hull := convex_hull(shape)) > 2:
            outlines[index] = hull
    return outlines


def _mostly_visible(objects: Instances, visible: np.ndarray) -> Instances:
    """Return the objects of which enough is `visible`. The visible parts of the others become ignored."""
    kept, regions = visible >= MIN_VISIBLE, objects.ignore_boxes
    ignored = np.concatenate([regions[_areas(regions) > 0], objects.boxes[~kept & (visible > 0)]])
    return objects[kept].replace(ignore_boxes=ignored)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
