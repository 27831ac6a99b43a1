"""The classic k-means on box shapes, with 1 − IoU as the distance. It knows nothing of strides.

N shapes `width, height`, K clusters.
"""

from typing import NamedTuple

import numpy as np

BINS_PER_OCTAVE = 24
RESTARTS, MAX_ROUNDS = 3, 60


class Clusters(NamedTuple):
    shapes: np.ndarray  # [K, 2] by rising area
    shares: np.ndarray  # [K] of the boxes
    mean_iou: float


def centred_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = np.minimum(a[:, 0, None], b[:, 0]) * np.minimum(a[:, 1, None], b[:, 1])
    return shared / (a.prod(axis=1)[:, None] + b.prod(axis=1) - shared)


def cluster(shapes: np.ndarray, k: int, seed: int) -> Clusters:
    """The best of a few seeded starts. With fewer than `k` distinct shapes, each is its own cluster."""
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
    """Shapes within 3% of each other become one weighted point, unless that leaves too few."""
    bins = (np.log2(shapes) * BINS_PER_OCTAVE).round().astype(np.int64)
    _, which, counts = np.unique(bins[:, 0] * (1 << 20) + bins[:, 1], return_inverse=True, return_counts=True)
    if len(counts) < 10 * k:
        return np.unique(shapes.round(9), axis=0, return_counts=True)
    return np.stack([np.bincount(which, shapes[:, axis]) / counts for axis in (0, 1)], axis=1), counts


def _k_means(points: np.ndarray, counts: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    # As in k-means++, a start is drawn by its distance from the earlier ones.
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
