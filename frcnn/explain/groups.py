"""Grouping objects by class, size and aspect ratio, for the tables of the reports."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Groups = dict[str, np.ndarray]  # each group's name and its members' indices

SIZE_EDGES = (8, 16, 32, 64, 128, 256)
RATIO_EDGES = (0.25, 0.5, 2, 4)


def standard_groups(shapes: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, Groups]:
    """Group objects by class, by the square root of their area, and by height / width. No group is empty."""
    widths, heights = shapes.clip(min=1e-6).T
    return {
        "class": named_groups(labels, classes),
        "size": _buckets(np.sqrt(widths * heights), SIZE_EDGES, " px"),
        "ratio": _buckets(heights / widths, RATIO_EDGES, ""),
    }


def named_groups(index: np.ndarray, names: Sequence[str]) -> Groups:
    """Return the members of each group, given each object's `index` into the group `names`."""
    return {names[value]: np.flatnonzero(index == value) for value in np.unique(index)}


def _buckets(values: np.ndarray, edges: Sequence[float], unit: str) -> Groups:
    names = [f"under {edges[0]}", *(f"{a} to {b}" for a, b in pairwise(edges))]
    return named_groups(
        np.digitize(values, edges), [name + unit for name in (*names, f"at least {edges[-1]}")]
    )
