"""Checking the boxes, labels, masks and corners of a caller's sample, and converting them to objects."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from frcnn.config.fields import Task
from frcnn.data.formats.shapes import clockwise
from frcnn.data.labels.shapes import with_mask_areas, with_rectangles
from frcnn.data.samples import Sample
from frcnn.structures.geometry import Size
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.structures.masks import EMPTY_MASK, mask_from_pixels, shape_bounds
from frcnn.structures.shapes import Shape, shape_column


def objects_of(sample: Sample, size: Size, num_classes: int, task: Task) -> Instances:
    """Return the objects of a sample whose image has `size`, or raise a `ValueError` with the fault."""
    boxes, labels = sample.boxes, _array(sample.labels)
    if isinstance(boxes, BoundingBoxes):  # torchvision's type, which states its format
        boxes = convert_bounding_box_format(boxes, new_format=BoundingBoxFormat.XYXY)
    shapes = _shapes(sample, labels.size, size, task) if task != "boxes" or boxes is None else []
    bounds = np.array([shape_bounds(shape or EMPTY_MASK) for shape in shapes]).reshape(-1, 4)
    objects = _labelled_boxes(bounds if boxes is None else _array(boxes), labels, size, num_classes)
    if task != "boxes" and any(shapes):
        gaps = np.maximum(bounds[:, :2] - objects.boxes[:, 2:], objects.boxes[:, :2] - bounds[:, 2:]).max(1)
        if apart := [index for index, shape in enumerate(shapes) if shape and gaps[index] > 1]:
            raise ValueError(
                f"the mask or the corners of object {apart[0]} lie outside its box. "
                "Give them in the same order and the same pixels as the boxes."
            )
        objects = objects.replace(shapes=shape_column(shapes))
    if task == "masks":
        return with_mask_areas(objects, np.ones(len(objects), bool), size)
    return with_rectangles(objects) if task == "rotated" else objects


def _labelled_boxes(boxes: np.ndarray, labels: np.ndarray, size: Size, num_classes: int) -> Instances:
    if boxes.size == labels.size == 0:
        return NO_OBJECTS
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        raise ValueError(
            f"boxes must be [N, 4] and labels [N], not {list(boxes.shape)} and {list(labels.shape)}."
        )
    if labels.dtype.kind not in "uif" or not np.isin(labels, np.arange(num_classes)).all():
        raise ValueError(
            f"labels must be indices into the classes, 0 to {num_classes - 1}, not {np.unique(labels)}."
        )
    boxes = boxes.astype(np.float64)
    sides = boxes[:, 2:] - boxes[:, :2]
    if not np.isfinite(boxes).all() or (sides < 0).any():
        raise ValueError(
            "boxes must be finite x1, y1, x2, y2, with x1 <= x2 and y1 <= y2. "
            "If yours are x, y, width, height, convert them."
        )
    if boxes.max() <= 1 < min(size) and sides.all(1).any() and boxes.min() >= 0:
        raise ValueError("boxes must be in pixels. Multiply fractions by the image's width and height.")
    inside = boxes.clip(0, size[::-1] * 2)
    usable = (inside[:, 2:] > inside[:, :2]).all(1)
    return Instances.labelled(boxes, labels.astype(np.int64), usable=usable)


def _shapes(sample: Sample, count: int, size: Size, task: Task) -> list[Shape | None]:
    """Return the shape of each of `count` objects, or nothing if the sample has none for the task."""
    if count and sample.corners is not None and task != "masks":
        corners = _array(sample.corners).astype(np.float64)
        if corners.shape not in ((count, 4, 2), (count, 8)) or not np.isfinite(corners).all():
            raise ValueError(
                f"corners must be finite and [N, 4, 2] with N = {count}, not {list(corners.shape)}."
            )
        return [clockwise(each) for each in corners.reshape(-1, 4, 2)]
    if not count or sample.masks is None:
        return []
    masks = [_array(mask) for mask in sample.masks]
    if len(masks) != count or any(mask.shape != size for mask in masks):
        found = [len(masks), *next((mask.shape for mask in masks if mask.shape != size), size)]
        raise ValueError(f"masks must be [N, H, W], which is {[count, *size]} here, not {found}.")
    encoded = (mask_from_pixels(mask > 0.5 if mask.dtype.kind == "f" else mask) for mask in masks)
    return [None if mask is EMPTY_MASK else mask for mask in encoded]


def _array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
