"""Merging the detections of an image's tiles. docs/inference.md explains the rule."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from frcnn.config.input import Input
from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample
from frcnn.evaluation.results import overlaps
from frcnn.structures.instances import Instances

SAME_IOU = 0.5
CONFIDENT = 0.5  # of the best score among the pieces that saw a side
OUTWARD = np.array([-1, -1, 1, 1])
MARGIN = 1 / 8  # of the overlap: the room for error in a box's centre, and in its side at a tile's edge


def merge_tiles(
    samples: Sequence[TransformedSample], results: Sequence[Instances], config: Input
) -> Instances:
    """`results` are in the image's pixels, one for each of its `samples`."""
    if len(samples) == 1:
        return results[0]
    kept = [
        result[centred_in(result.boxes, sample.core, MARGIN * config.overlap)]
        for sample, result in zip(samples, results, strict=True)
    ]
    windows = np.array([sample.window for sample in samples], float)
    found = Instances.concatenate(kept)
    boxes, scores = found.boxes, found.scores
    best = _best_of_group(scores, _duplicates(kept, windows))
    own = windows.repeat([len(result.scores) for result in kept], axis=0)
    joined = _joined(boxes * OUTWARD, scores, own * OUTWARD, best, MARGIN * config.overlap) * OUTWARD
    order = np.argsort(-scores, kind="stable")
    return found.replace(boxes=joined)[order[best[order] == order]]


def _joined(
    sides: np.ndarray, scores: np.ndarray, edges: np.ndarray, best: np.ndarray, margin: float
) -> np.ndarray:
    """The boxes, with the best of each group made whole. `sides` and their tiles' `edges` grow outward.

    A side is cut where it meets its tile's edge and the object goes on. Each side of the whole comes from
    the confident pieces that saw it, so that a faint and loose one stretches nothing.
    """

    def group_maximum(values: np.ndarray) -> np.ndarray:
        highest = np.full_like(values, -np.inf)
        np.maximum.at(highest, best, values)
        return highest[best]

    cut = (edges - sides <= margin) & (group_maximum(sides) > edges)
    say = np.where(cut, 0, scores[:, None])
    whole = group_maximum(np.where(say >= CONFIDENT * group_maximum(say), sides, -np.inf))
    return np.where(cut.any(axis=1, keepdims=True), whole, sides)


def _duplicates(results: Sequence[Instances], windows: np.ndarray) -> Iterator[tuple[int, int]]:
    """One-to-one pairs from two tiles that agree in the strip that both see, the most confident first."""
    starts = list(accumulate((len(result.scores) for result in results), initial=0))
    for i, first in enumerate(results):
        low, high = np.maximum(windows[i, :2], windows[:i, :2]), np.minimum(windows[i, 2:], windows[:i, 2:])
        for j in np.flatnonzero((low < high).all(axis=1)).tolist():
            second, strip = results[j], (np.tile(low[j], 2), np.tile(high[j], 2))
            ious = overlaps(first.boxes.clip(*strip), second.boxes.clip(*strip))
            ious *= first.labels[:, None] == second.labels
            merit = ious * first.scores[:, None] * second.scores
            paired: set[int] = set()
            for a, b in sorted(np.argwhere(ious > SAME_IOU).tolist(), key=lambda at: -merit[at[0], at[1]]):
                if paired.isdisjoint(pair := (starts[i] + a, starts[j] + b)):
                    paired.update(pair)
                    yield pair


def _best_of_group(scores: np.ndarray, pairs: Iterator[tuple[int, int]]) -> np.ndarray:
    """For each detection, the best-scoring one that a chain of pairs joins it to."""
    parent = list(range(len(scores)))

    def root(index: int) -> int:
        while parent[index] != index:
            index = parent[index]
        return index

    for pair in pairs:
        worse, better = sorted(map(root, pair), key=lambda index: scores[index])
        parent[worse] = better
    return np.array([root(index) for index in range(len(scores))], int)
