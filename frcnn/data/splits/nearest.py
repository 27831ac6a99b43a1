"""Near neighbours among many vectors, in about linear time, by a forest of random projection trees."""

from collections.abc import Iterator

import numpy as np

EXACT, LEAF = 1024, 256  # up to this many vectors are searched in full, and a leaf holds at most this many
NEIGHBOURS, CHUNK = 6, 4096


def near_pairs(queries: np.ndarray, known: np.ndarray, radius: float, trees: int) -> np.ndarray:
    """`[P, 2]` indices: each query with its nearest few known vectors within `radius`. Pairs may repeat."""
    rng = np.random.default_rng(0)
    everything = np.arange(len(queries)), np.arange(len(known))
    if len(known) <= EXACT:
        leaves = [everything]
    else:
        leaves = [leaf for _ in range(trees) for leaf in _leaves(queries, known, *everything, rng)]
    pairs = [np.zeros((0, 2), int)]
    for all_rows, columns in leaves:
        there = known[columns]
        for first in range(0, len(all_rows) if len(columns) else 0, CHUNK):
            rows = all_rows[first : first + CHUNK]
            here = queries[rows]
            squares = (here**2).sum(1)[:, None] + (there**2).sum(1) - 2 * here @ there.T
            close = np.flatnonzero(squares.min(1) <= radius**2)
            nearest = squares[close].argpartition(min(NEIGHBOURS, len(columns)) - 1)[:, :NEIGHBOURS]
            row, rank = np.nonzero(squares[close[:, None], nearest] <= radius**2)
            pairs.append(np.stack([rows[close[row]], columns[nearest[row, rank]]], axis=1))
    return np.concatenate(pairs)


def _leaves(
    queries: np.ndarray, known: np.ndarray, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halves the known vectors along a direction in which they differ, and sends each query to its half."""
    if len(columns) <= LEAF or not len(rows):
        yield rows, columns
        return
    weights = rng.standard_normal(16, np.float32)
    direction = (weights - weights.mean()) @ known[rng.choice(columns, len(weights))]
    places = known[columns] @ direction
    order, half = places.argsort(kind="stable"), len(columns) // 2
    below = queries[rows] @ direction < places[order[half - 1 : half + 1]].mean()
    yield from _leaves(queries, known, rows[below], columns[order[:half]], rng)
    yield from _leaves(queries, known, rows[~below], columns[order[half:]], rng)
