"""How well detections overlap labelled objects: as upright boxes, as masks, or as rotated boxes.

The detections' fields decide what their task is. In shapes, D is the number of an image's detections, G the
number of its objects, and P a number of pairs. For a crowd, the IoU of every kind is replaced by the share of
the detection that lies inside the crowd, as in COCO.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from pycocotools import mask as coco_mask

from frcnn.config.fields import Task
from frcnn.data.records import Record
from frcnn.evaluation.results import spans
from frcnn.structures import boxes, rotated
from frcnn.structures.instances import Instances
from frcnn.structures.masks import to_rle
from frcnn.structures.outlines import object_corners
from frcnn.structures.shapes import Corners

MATCH_IOU = 0.5  # the lowest IoU at which any metric matches a detection to an object


class Pairs(NamedTuple):
    """The detections and objects of one image that have the same class, and an IoU of at least 0.5."""

    detection: np.ndarray  # [P]
    target: np.ndarray  # [P] an index into the objects
    iou: np.ndarray  # [P]

    def select(self, index: np.ndarray) -> "Pairs":
        """Return the pairs that a mask or a list of indices selects."""
        return Pairs(self.detection[index], self.target[index], self.iou[index])


def task_of(results: Sequence[Instances]) -> Task:
    """Return the task of the model that made these detections."""
    if results and results[0].corners is not None:
        return "rotated"
    return "masks" if results and results[0].shapes is not None else "boxes"


def has_mask(objects: Instances) -> np.ndarray:
    """Return which objects `[G]` were labelled with more than an upright box."""
    return np.zeros(len(objects), bool) if objects.shapes is None else objects.shapes.astype(bool)


def box_ious(found: Instances, objects: Instances) -> np.ndarray:
    """Return the IoU `[D, G]` of the upright boxes."""
    if not len(found) or not len(objects):
        return np.zeros((len(found), len(objects)))
    return coco_mask.iou(xywh(found.boxes), xywh(objects.boxes), objects.crowd.astype(np.uint8))


def task_ious(found: Instances, record: Record) -> np.ndarray:
    """Return the IoU `[D, G]` of the detections with the record's objects, by the task's own shapes.

    A mask is compared by its box with an object that has only a box. A rotated box is compared with the
    smallest rectangle around what was drawn.
    """
    objects = record.objects
    if found.corners is not None:
        return _rotated_ious(found.corners, object_corners(objects), objects.crowd)
    ious = box_ious(found, objects)
    if found.shapes is not None:
        touch, size = (ious > 0) & has_mask(objects), (record.height, record.width)
        if touch.any():
            rows, columns = touch.any(axis=1), touch.any(axis=0)
            ious[np.ix_(rows, columns)] = coco_mask.iou(
                [to_rle(each, size) for each in found.shapes[rows]],
                [to_rle(each, size) for each in objects.shapes[columns]],
                objects.crowd[columns].astype(np.uint8),
            )
    return ious


def box_pairs(found: Instances, objects: Instances) -> Pairs:
    """Return the pairs whose upright boxes are close."""
    return _close_pairs(found, objects, partial(box_ious, objects=objects))


def task_pairs(found: Instances, record: Record) -> Pairs:
    """Return the pairs that are close by `task_ious`."""
    return _close_pairs(found, record.objects, partial(task_ious, record=record))


def dota_pairs(found: Instances, objects: Instances) -> Pairs:
    """Return the pairs of DOTA's rule: an IoU above 0.5 with the quadrilateral as it was drawn."""
    drawn = object_corners(objects).copy()
    for index, shape in enumerate(() if objects.shapes is None else objects.shapes):
        if isinstance(shape, Corners):
            drawn[index] = shape.points
    pairs = _close_pairs(found, objects, lambda some: _rotated_ious(some.corners, drawn, objects.crowd))
    return pairs.select(pairs.iou > MATCH_IOU)


def xywh(corner_boxes: np.ndarray) -> np.ndarray:
    """Return boxes `[N, 4]` in COCO's form: left, top, width and height."""
    low, high = corner_boxes[:, :2], corner_boxes[:, 2:]
    # pycocotools reads the array's memory row by row, whatever order the array says it has.
    return np.ascontiguousarray(np.hstack([low, high - low], dtype=np.float64))


def _close_pairs(found: Instances, objects: Instances, ious_of: Callable[[Instances], np.ndarray]) -> Pairs:
    """Return the close pairs, given a function that compares some of the detections with all objects."""
    candidates = np.flatnonzero(np.isin(found.labels, objects.labels))
    parts = [(candidates[:0], candidates[:0], np.zeros(0))]
    for own in (candidates[span] for span in spans(len(candidates), len(objects))):
        ious = ious_of(found[own])
        d, g = np.nonzero((ious >= MATCH_IOU) & (found.labels[own, None] == objects.labels))
        parts.append((own[d], g, ious[d, g]))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _rotated_ious(corners: np.ndarray, quadrilaterals: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Return the IoU `[D, G]` of rotated boxes `[D, 4, 2]` with any quadrilaterals `[G, 4, 2]`."""
    found, drawn = (torch.from_numpy(np.array(each, np.float64)) for each in (corners, quadrilaterals))
    d, g = boxes.intersection(rotated.bounds(found), rotated.bounds(drawn)).nonzero(as_tuple=True)
    shared, areas = rotated.intersection(drawn[g], found[d]), rotated.area(found)[d]
    union = torch.where(torch.tensor(crowd)[g], areas, areas + rotated.area(drawn)[g] - shared)
    ious = np.zeros((len(found), len(drawn)))
    ious[d.numpy(), g.numpy()] = (shared / union.clamp(min=boxes.TINY)).numpy()
    return ious
