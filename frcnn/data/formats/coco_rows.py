"""Reading the rows of a COCO file: annotations and categories."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from frcnn.data.discovery.files import flag, number, optional_number
from frcnn.data.formats.entries import EXPORT_AGAIN, Label
from frcnn.data.formats.masks import mask_from_runs
from frcnn.data.formats.per_dataset import MAX_FRACTION
from frcnn.data.formats.shapes import NOT_READ, class_text, rectangle
from frcnn.data.problems import BadFile
from frcnn.data.records import Box, ImageId
from frcnn.structures.masks import mask_bounds
from frcnn.structures.shapes import Mask, Polygons, Shape

Row = dict[str, Any]


def compact_segmentation(row: Row, reads_shapes: bool = True) -> Row:
    """Replace a row's segmentation by a `Shape` or by a `BadFile`, and fill in a missing box from it.

    This runs while the file is parsed, because polygons need eight times as much memory as Python lists.
    """
    if not (segmentation := row.get("segmentation")):
        return row
    if segmentation == [[]]:
        shape: Shape | BadFile | None = None
    elif reads_shapes or not row.get("bbox"):
        try:
            shape = segmentation_shape(segmentation)
        except BadFile as error:
            shape = error.with_traceback(None)
    else:
        shape = NOT_READ
    row["segmentation"] = shape
    if not row.get("bbox") and isinstance(shape, Mask):
        x1, y1, x2, y2 = mask_bounds(shape)
        row["bbox"] = [x1, y1, x2 - x1, y2 - y1]
    elif not row.get("bbox") and isinstance(segmentation, list):
        parts = (part for part in _parts(segmentation) if isinstance(part, list))
        values = [number(value, "a polygon value") for part in parts for value in _flat(part)]
        if len(values) >= 4:
            xs, ys = values[0::2], values[1::2]
            row["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return row


def segmentation_shape(segmentation: Any) -> Shape:
    """Return the mask or the polygons of a segmentation, or raise a `BadFile`.

    Parts with fewer than three points enclose nothing, and are left out.
    """
    if isinstance(segmentation, dict):
        return mask_from_runs(segmentation.get("counts"), segmentation.get("size"))
    try:
        # A view of another array would cost memory, so each part is copied.
        parts = [np.array(part, float).reshape(-1, 2).copy() for part in _parts(segmentation)]
    except (TypeError, ValueError, OverflowError, IndexError):
        parts = []
    if not parts or not all(math.isfinite(points.sum()) for points in parts):
        raise BadFile("is not a list of numbers with an x and a y for each point", EXPORT_AGAIN)
    if not (kept := tuple(points for points in parts if len(points) > 2)):
        raise BadFile("has no part with at least 3 points", EXPORT_AGAIN)
    return Polygons(kept)


def _parts(polygons: list[Any]) -> list[Any]:
    """Return the parts of an outline. Some writers give a single part without the list around it."""
    is_one_part = not isinstance(polygons[0], list) or (len(polygons[0]) == 2 and len(polygons[-1]) == 2)
    return [polygons] if is_one_part else polygons


def _flat(part: list[Any]) -> list[Any]:
    return [value for each in part for value in (each if isinstance(each, list) else [each])]


def label_of(row: Row, names: dict[int, str]) -> Label:
    """Return the label of an annotation that `compact_segmentation` has seen."""
    category = as_id(row.get("category_id"))
    if category not in names:
        raise BadFile(f"category_id {category} is not among the categories", EXPORT_AGAIN)
    box, attributes, shape = corners(row.get("bbox")), row.get("attributes"), row.get("segmentation") or None
    if row.get("bbox_mode") == 0:  # Detectron2's XYXY_ABS
        box = box[0], box[1], box[2] - box[0], box[3] - box[1]
    name, crowd = names[int(category)], flag(row.get("iscrowd"))
    area = number(row["area"], "area") if row.get("area") else None
    # CVAT gives a rotated box as it was before the rotation. The box of a mask is already around the mask.
    if shape is None and isinstance(attributes, dict) and attributes.get("rotation"):
        return rectangle(name, box, optional_number(attributes["rotation"]))._replace(crowd=crowd, area=area)
    if isinstance(shape, BadFile):
        return Label(name, box, crowd=crowd, area=area, fault=shape.cause)
    size = tuple(shape.rle["size"]) if isinstance(shape, Mask) else None
    return Label(name, box, crowd=crowd, area=area, shape=shape, mask_size=size)


def refuse_corner_boxes(labels: Sequence[Label]) -> None:
    """Raise if the recorded areas show that each bbox holds two corners, and not a corner and a size."""

    def has_area_of_corners(label: Label) -> bool:
        x1, y1, x2, y2 = label.box
        width, height = x2 - 2 * x1, y2 - 2 * y1
        close = partial(math.isclose, label.area or 0, rel_tol=1e-3)
        return min(width, height) > 0 and close(width * height) and not close((x2 - x1) * (y2 - y1))

    sample = labels[:1000]
    if 2 * sum(map(has_area_of_corners, sample)) > len(sample):
        raise BadFile(
            "its areas show that each bbox is two corners", "Convert each bbox to [left, top, width, height]."
        )


def are_fractions(labels: Sequence[Label]) -> bool:
    """Return whether the boxes are fractions of the image. Raise if they are, but often reach outside it."""
    boxes = [label.box for label in labels]
    values = (value for x1, y1, x2, y2 in boxes for value in (x1, y1, x2 - x1, y2 - y1))
    if any(value > MAX_FRACTION for value in values) or all(
        value.is_integer() for box in boxes for value in box
    ):
        return False
    if sum(max(box) > MAX_FRACTION for box in boxes) > len(boxes) / 50:
        raise BadFile(
            "its boxes are fractions of the image, but do not fit the image as left, top, width and height",
            "If x and y are the centre, convert each bbox to [left, top, width, height] in pixels.",
        )
    return True


def class_names(categories: list[Row], used: set[ImageId]) -> dict[int, str]:
    """Return the name of each category id, in the order of the ids. `used` has the ids that have objects."""
    # Roboflow adds a category without objects, as the parent of the real ones.
    parents = {str(row.get("supercategory")) for row in categories}
    names: dict[Any, str] = {}
    for row in categories:
        category = as_id(row.get("id"))
        class_name = class_text(row.get("name")) or str(category)
        if not isinstance(category, int) or names.get(category, class_name) != class_name:
            raise BadFile(f"the category id {category!r} is not a unique whole number", EXPORT_AGAIN)
        if category in used or not (row.get("supercategory") == "none" and class_name in parents):
            names[category] = class_name
    # A name with two supercategories is two classes, such as a mouse under "animal" and under "electronic".
    groups = defaultdict(set)
    for row in categories:
        own, group = names.get(as_id(row.get("id"))), row.get("supercategory")
        if own and group not in (None, "", "none", own):
            groups[own].add(str(group))
    return {
        category: f"{class_name} ({category})" if len(groups[class_name]) > 1 else class_name
        for category, class_name in sorted(names.items())
    }


def as_id(value: Any) -> ImageId:
    """Return an id in one form, so that 7, 7.0 and "7" are equal. Any other text stays as it is."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    text = str(value).strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def corners(bbox: Any) -> Box:
    """Return `x1, y1, x2, y2` for COCO's `[left, top, width, height]`."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise BadFile("bbox is not [x, y, width, height]", EXPORT_AGAIN)
    x, y, width, height = [number(value, "a bbox value") for value in bbox]
    return x, y, x + width, y + height
