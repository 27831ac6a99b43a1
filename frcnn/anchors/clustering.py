"""The classic k-means on box shapes, with 1 − IoU as the distance. It ignores the pyramid's strides.

A shape is a row `width, height`. There are K clusters.
"""

from typing import NamedTuple

import numpy as np

BINS_PER_OCTAVE = 24
RESTARTS, MAX_ROUNDS = 3, 60


class Clusters(NamedTuple):
    """The result of clustering box shapes."""

    shapes: np.ndarray  # [K, 2] by rising area
    shares: np.ndarray  # [K] the share of the boxes in each cluster
    mean_iou: float  # the mean IoU of a box with the shape of its cluster


def centred_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the IoU of each shape in `a` with each shape in `b`, when both have the same centre."""
    shared = np.minimum(a[:, 0, None], b[:, 0]) * np.minimum(a[:, 1, None], b[:, 1])
    return shared / (a.prod(axis=1)[:, None] + b.prod(axis=1) - shared)


def cluster(shapes: np.ndarray, k: int, seed: int) -> Clusters:
    """Return the best of a few k-means runs. With fewer than `k` distinct shapes, each is its own cluster."""
    points, counts = _condense(shapes, k)
    rng = np.random.default_rng([seed, k])
    tries = [_k_means(points, counts, min(k, len(points)), rng) for _ in range(RESTARTS)]
    centres = max(tries, key=lambda tried: counts @ centred_ious(points, tried).max(axis=1))
    centres = centres[np.argsort(centres.prod(axis=1))]

    chunks = (centred_ious(chunk, centres) for chunk in np.array_split(shapes, len(shapes) * k // 10**6 + 1))
    nearest, best = np.concatenate([(ious.argmax(axis=1), ious.max(axis=1)) for ious in chunks], axis=1)
    return Clusters(
        centres, np.bincount(nearest.astype(int), minlength=len(centres)) / len(shapes), float(best.mean())
    )


def _condense(shapes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return fewer shapes to cluster, and the number of boxes that each represents.

    Shapes within about 3% of each other are merged, unless that would leave too few for `k` clusters.
    """
    bins = (np.log2(shapes) * BINS_PER_OCTAVE).round().astype(np.int64)
    _, which, counts = np.unique(bins[:, 0] * (1 << 20) + bins[:, 1], return_inverse=True, return_counts=True)
    if len(counts) < 10 * k:
        return np.unique(shapes.round(9), axis=0, return_counts=True)
    return np.stack([np.bincount(which, shapes[:, axis]) / counts for axis in (0, 1)], axis=1), counts


def _k_means(points: np.ndarray, counts: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    # As in k-means++, a shape far from the earlier centres is more likely to become the next centre.
    centres, distance = np.empty((k, 2)), np.ones(len(points))
    for index in range(k):
        odds = counts * distance + 1e-300
        centres[index] = points[rng.choice(len(points), p=odds / odds.sum())]
        distance = np.minimum(distance, 1 - centred_ious(points, centres[index, None])[:, 0]).clip(min=0)

    orders = np.argsort(points, axis=0).T
    for _ in range(MAX_ROUNDS):
        nearest, before = centred_ious(points, centres).argmax(axis=1), centres.copy()
        for index in np.unique(nearest):
            for axis, order in enumerate(orders):  # the weighted median on each axis
                members = order[nearest[order] == index]
                total = counts[members].cumsum()
                centres[index, axis] = points[members[np.searchsorted(total, total[-1] / 2)], axis]
        if np.array_equal(centres, before):
            break
    return centres
