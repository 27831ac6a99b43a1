"""How well anchors can match a set of boxes, on the real grid.

N boxes, A anchor shapes. Comparing centred shapes would flatter small anchors on coarse levels: no anchor
is centred on an object, only on the nearest cell.
"""

from typing import NamedTuple

import numpy as np

from frcnn.config.anchors import Anchors

CHUNK = 1 << 15


class BoxSet(NamedTuple):
    """Objects in the pixels that the network sees."""

    boxes: np.ndarray  # [N, 4]
    image_sizes: np.ndarray  # [N, 2] width and height of each box's image
    labels: np.ndarray  # [N]
    images: np.ndarray  # [N] which image each box is in

    @property
    def shapes(self) -> np.ndarray:
        """`[N, 2]` widths and heights."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def subset(self, index: np.ndarray | slice) -> "BoxSet":
        return BoxSet(*(column[index] for column in self))


class AnchorRecall(NamedTuple):
    """The fields' names are keys of `anchors --json`."""

    reach50: float  # the share of boxes whose best anchor has an IoU of 0.5
    reach70: float
    mean_iou: float

    @classmethod
    def of(cls, best_ious: np.ndarray) -> "AnchorRecall":
        return cls(
            float((best_ious >= 0.5).mean()), float((best_ious >= 0.7).mean()), float(best_ious.mean())
        )


def grid_ious(objects: BoxSet, shapes: np.ndarray, strides: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`[N, A]`: each box's IoU with the best-placed anchor of each shape, which is the nearest on each axis.

    `shapes` is `[A, 2]`. Cell i of a shape's level is centred at `i * strides + offsets`, both `[A]`.
    """
    shared = np.ones((len(objects.boxes), len(shapes)))
    for axis in (0, 1):
        low, high = objects.boxes[:, axis, None], objects.boxes[:, axis + 2, None]
        last_cell = np.ceil(objects.image_sizes[:, axis, None] / strides) - 1
        centre = (((low + high) / 2 - offsets) / strides).round().clip(0, last_cell) * strides + offsets
        half = shapes[:, axis] / 2
        shared *= (np.minimum(high, centre + half) - np.maximum(low, centre - half)).clip(min=0)
    return shared / (objects.shapes.prod(1)[:, None] + shapes.prod(1) - shared)


def best_anchors(objects: BoxSet, anchors: Anchors) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the IoU of its best anchor and that anchor's stride."""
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
    return AnchorRecall.of(best_anchors(objects, anchors)[0])
