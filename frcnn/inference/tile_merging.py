"""Merging the detections from the tiles of one image. docs/inference.md explains the rule.

An object that several tiles see gives a group of detections. The one with the best score is kept, with all of
its fields. If the edge of its tile cut the object, the others complete its box, and its mask or rotated box.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from frcnn.config.input import Input
from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample
from frcnn.evaluation.results import overlaps
from frcnn.inference.tile_shapes import detected_shapes, iou_inside, stitched
from frcnn.structures.geometry import point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import EMPTY_MASK, mask_bounds
from frcnn.structures.outlines import smallest_rectangle

SAME_OBJECT_IOU = 0.5  # measured only in the area that both tiles see
MIN_SCORE_SHARE = 0.5  # of the best score, for a detection to set a side of the merged box
MARGIN_SHARE = 1 / 8  # of the tiles' overlap: the error allowed in a box's centre, and at a tile's edge
OUTWARD = np.array([-1, -1, 1, 1])  # multiplying a box by this makes each of its sides grow outward


def merge_tiles(
    samples: Sequence[TransformedSample], results: Sequence[Instances], config: Input
) -> Instances:
    """Return the detections of a whole image, in order of falling score.

    Args:
        samples: The tiles of the image.
        results: The detections of each tile, already in the pixels of the whole image.
        config: The settings that the tiles were cut with.
    """
    if len(samples) == 1:
        return results[0]
    margin = MARGIN_SHARE * config.overlap
    by_tile = [
        result[centred_in(result.boxes, sample.core, margin)]
        for sample, result in zip(samples, results, strict=True)
    ]
    windows = np.array([sample.window for sample in samples], float)
    found = Instances.concatenate(by_tile)
    best = _best_of_group(found.scores, _same_object_pairs(by_tile, windows))
    own_windows = windows.repeat([len(each) for each in by_tile], axis=0)
    boxes, is_cut = _extended_boxes(found, own_windows, best, margin)
    order = np.argsort(-found.scores, kind="stable")
    kept = order[best[order] == order]
    merged = found.replace(boxes=boxes)[kept]
    if found.corners is None and found.shapes is None:
        return merged

    for row in np.flatnonzero(is_cut[kept]):
        group = best == kept[row]
        if (whole := stitched(found[group], own_windows[group], margin)) is EMPTY_MASK:
            continue
        if found.corners is None:
            merged.shapes[row] = whole
            merged.boxes[row] = (
                np.maximum(merged.boxes[row] * OUTWARD, mask_bounds(whole) * OUTWARD) * OUTWARD
            )
        else:
            merged.corners[row] = smallest_rectangle(whole)
    if found.corners is None:
        return merged
    image = samples[0].record
    return merged.replace(boxes=point_bounds(merged.corners)).clipped((0, 0, image.width, image.height))


def _extended_boxes(
    found: Instances, windows: np.ndarray, best: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes, with each cut one replaced by the box of its whole group, and which ones were cut.

    A side is cut if it lies at the edge of its tile, and another detection of the group reaches further. Each
    side of the group's box comes from the confident detections that saw that side, so that a loose detection
    with a low score cannot stretch the box.

    Args:
        found: The N detections of all tiles.
        windows: `[N, 4]`, the tile of each detection.
        best: `[N]`, the index of the best detection in each detection's group.
        margin: How near to its tile's edge a side must be to count as cut, in pixels.
    """

    def group_maximum(values: np.ndarray) -> np.ndarray:
        highest = np.full_like(values, -np.inf)
        np.maximum.at(highest, best, values)
        return highest[best]

    sides, edges = found.boxes * OUTWARD, windows * OUTWARD
    is_cut = (edges - sides <= margin) & (group_maximum(sides) > edges)
    side_scores = np.where(is_cut, 0, found.scores[:, None])
    is_confident = side_scores >= MIN_SCORE_SHARE * group_maximum(side_scores)
    whole = group_maximum(np.where(is_confident, sides, -np.inf))
    boxes = np.where(is_cut.any(axis=1, keepdims=True), whole, sides) * OUTWARD
    return boxes, is_cut.any(axis=1)


def _same_object_pairs(by_tile: Sequence[Instances], windows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs of detections from two tiles that show one object, as indices into all detections.

    Between two tiles, a detection is in at most one pair. Pairs with a high IoU and high scores go first.
    """
    starts = list(accumulate(map(len, by_tile), initial=0))
    for i, first in enumerate(by_tile):
        low, high = np.maximum(windows[i, :2], windows[:i, :2]), np.minimum(windows[i, 2:], windows[:i, 2:])
        for j in np.flatnonzero((low < high).all(axis=1)).tolist():
            second = by_tile[j]
            ious = _ious_inside(first, second, (*low[j], *high[j]))
            merit = ious * first.scores[:, None] * second.scores
            candidates = np.argwhere(ious > SAME_OBJECT_IOU).tolist()
            paired: set[int] = set()
            for a, b in sorted(candidates, key=lambda at: -merit[at[0], at[1]]):
                if paired.isdisjoint(pair := (starts[i] + a, starts[j] + b)):
                    paired.update(pair)
                    yield pair


def _ious_inside(first: Instances, second: Instances, area: Sequence[float]) -> np.ndarray:
    """Return the IoU inside `area` of each pair of one class, by the task's own shapes."""
    boxes, other_boxes = first.clipped(area).boxes, second.clipped(area).boxes
    ious = overlaps(boxes, other_boxes) * (first.labels[:, None] == second.labels)
    shapes, others = detected_shapes(first), detected_shapes(second)
    for a, b in np.argwhere(ious > 0) if shapes else ():
        ious[a, b] = iou_inside(shapes[a], others[b], np.stack([boxes[a], other_boxes[b]]))
    return ious


def _best_of_group(scores: np.ndarray, pairs: Iterator[tuple[int, int]]) -> np.ndarray:
    """Return, for each detection, the index of the best detection that a chain of pairs links to it."""
    parent = list(range(len(scores)))

    def root(index: int) -> int:
        while parent[index] != index:
            index = parent[index]
        return index

    for pair in pairs:
        worse, better = sorted(map(root, pair), key=lambda index: scores[index])
        parent[worse] = better
    return np.array([root(index) for index in range(len(scores))], int)
