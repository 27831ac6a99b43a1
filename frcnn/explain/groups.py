"""Grouping objects by class, size and aspect ratio, for the tables of the reports."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Groups = dict[str, np.ndarray]  # each group's name and its members' indices

SIZE_EDGES = (8, 16, 32, 64, 128, 256)
RATIO_EDGES = (0.25, 0.5, 2, 4)


def _range_names(edges: Sequence[float], unit: str) -> list[str]:
    inner = [f"{low} to {high}" for low, high in pairwise(edges)]
    return [name + unit for name in (f"under {edges[0]}", *inner, f"at least {edges[-1]}")]


SIZE_NAMES, RATIO_NAMES = _range_names(SIZE_EDGES, " px"), _range_names(RATIO_EDGES, "")


def standard_groups(shapes: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, Groups]:
    """Group objects by class, by the square root of their area, and by height / width. No group is empty."""
    sizes, ratios = sizes_and_ratios(shapes)
    return {
        "class": named_groups(labels, classes),
        "size": named_groups(sizes, SIZE_NAMES),
        "ratio": named_groups(ratios, RATIO_NAMES),
    }


def sizes_and_ratios(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each object's index into `SIZE_NAMES` and into `RATIO_NAMES`, given its width and height."""
    widths, heights = shapes.clip(min=1e-6).T
    return np.digitize(np.sqrt(widths * heights), SIZE_EDGES), np.digitize(heights / widths, RATIO_EDGES)


def named_groups(index: np.ndarray, names: Sequence[str]) -> Groups:
    """Return the members of each group, given each object's `index` into the group `names`."""
    return {names[value]: np.flatnonzero(index == value) for value in np.unique(index)}
