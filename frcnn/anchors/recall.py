"""Measuring how well the anchors cover a set of boxes, with the anchors at their real positions.

An anchor is centred on a cell, not on the object. Comparing only the shapes would therefore overrate small
anchors on coarse levels. Shapes: N boxes, A anchor shapes.
"""

from typing import NamedTuple

import numpy as np

from frcnn.config.anchors import Anchors

CHUNK = 1 << 15


class BoxSet(NamedTuple):
    """The objects of many images, in the pixels of the network's input."""

    boxes: np.ndarray  # [N, 4]
    image_sizes: np.ndarray  # [N, 2] width and height of each box's image
    labels: np.ndarray  # [N]
    images: np.ndarray  # [N] which image each box is in

    @property
    def shapes(self) -> np.ndarray:
        """The width and height of each box, `[N, 2]`."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def subset(self, index: np.ndarray | slice) -> "BoxSet":
        """Return the objects that `index` selects."""
        return BoxSet(*(column[index] for column in self))


class AnchorRecall(NamedTuple):
    """How well anchors cover a set of boxes. The field names are keys in the output of `anchors --json`."""

    reach50: float  # the share of boxes whose best anchor has an IoU of at least 0.5
    reach70: float  # the same for an IoU of at least 0.7
    mean_iou: float  # the mean IoU of a box with its best anchor

    @classmethod
    def of(cls, best_ious: np.ndarray) -> "AnchorRecall":
        """Return the recall, given the IoU of each box with its best anchor."""
        return cls(
            float((best_ious >= 0.5).mean()), float((best_ious >= 0.7).mean()), float(best_ious.mean())
        )


def grid_ious(objects: BoxSet, shapes: np.ndarray, strides: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the IoU `[N, A]` of each box with the nearest anchor of each shape.

    `shapes` is `[A, 2]`. Cell i of a shape's level is centred at `i * strides + offsets`, which are `[A]`.
    """
    # The arrays are `[A, N]` until the end, because NumPy is much faster when the last axis is the long one.
    strides, offsets = strides[:, None], offsets[:, None]
    shared = np.ones((len(shapes), len(objects.boxes)))
    for axis in (0, 1):
        low, high = objects.boxes[:, axis], objects.boxes[:, axis + 2]
        last_cell = np.ceil(objects.image_sizes[:, axis] / strides) - 1
        centre = (((low + high) / 2 - offsets) / strides).round().clip(0, last_cell) * strides + offsets
        half = shapes[:, axis, None] / 2
        shared *= (np.minimum(high, centre + half) - np.maximum(low, centre - half)).clip(min=0)
    return (shared / (objects.shapes.prod(1) + shapes.prod(1)[:, None] - shared)).T


def best_anchors(objects: BoxSet, anchors: Anchors) -> tuple[np.ndarray, np.ndarray]:
    """Return the IoU of each box with its best anchor, and the stride of that anchor."""
    levels = zip(anchors.strides, anchors.level_bases(), anchors.level_shapes(), strict=True)
    rows = np.array(
        [(*shape, s, anchors.center_offset * base) for s, base, shapes in levels for shape in shapes]
    )
    best, strides = [], []
    for first in range(0, len(objects.boxes), CHUNK):
        ious = grid_ious(objects.subset(slice(first, first + CHUNK)), rows[:, :2], rows[:, 2], rows[:, 3])
        best.append(ious.max(axis=1))
        strides.append(rows[ious.argmax(axis=1), 2].astype(int))
    return np.concatenate(best), np.concatenate(strides)


def anchor_recall(objects: BoxSet, anchors: Anchors) -> AnchorRecall:
    """Return how well the `anchors` cover the `objects`."""
    return AnchorRecall.of(best_anchors(objects, anchors)[0])
