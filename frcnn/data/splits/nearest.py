"""Finds near vectors and groups of linked images, in a time that is about linear in their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

EXACT = 1024  # Up to this many known vectors are searched in full. More go into random projection trees.
LEAF = 256  # the most vectors in one leaf of a tree
NEIGHBOURS, CHUNK = 6, 4096


def near_pairs(queries: np.ndarray, known: np.ndarray, radius: float, trees: int = 6) -> np.ndarray:
    """Return `[P, 2]` indices that pair each query with its few nearest known vectors within `radius`."""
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
    found = np.concatenate(pairs)
    return found[np.unique(found @ [len(known), 1], return_index=True)[1]]


def select_pairs(
    pairs: np.ndarray, test: Callable[[np.ndarray, np.ndarray], np.ndarray], a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Return the pairs `(i, j)` for which `test(a[i], b[j])` holds. They are tested in batches."""
    batches = (pairs[first : first + CHUNK] for first in range(0, len(pairs), CHUNK))
    return np.concatenate([pairs[:0], *(each[test(a[each[:, 0]], b[each[:, 1]])] for each in batches)])


def linked_groups(count: int, links: Iterable[Sequence[int]]) -> list[list[int]]:
    """Return the numbers below `count` in groups, so that the two ends of each link are in one group."""
    roots = list(range(count))

    def root(index: int) -> int:
        while roots[index] != index:
            roots[index] = roots[roots[index]]
            index = roots[index]
        return index

    for one, other in links:
        roots[root(one)] = root(other)
    members: dict[int, list[int]] = {}
    for index in range(count):
        members.setdefault(root(index), []).append(index)
    return list(members.values())


def _leaves(
    queries: np.ndarray, known: np.ndarray, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halve the known vectors along a direction in which they differ, and send each query to its half."""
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
