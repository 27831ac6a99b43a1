"""Cutting a large image into overlapping tiles. Without `input.tile`, the whole image is one tile."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from frcnn.config.input import Input
from frcnn.structures.geometry import Window

Region = tuple[float, float, float, float]
EVERYWHERE = (-inf, -inf, inf, inf)


class Tile(NamedTuple):
    """One part of an image. Neighbouring tiles' windows overlap, but their cores do not."""

    window: Window
    core: Region  # reaches to the middle of each overlap, so every point is in the core of one tile


def tiles(height: int, width: int, config: Input) -> list[Tile]:
    """Return the tiles that cover an image of this size, row by row."""
    if config.tile is None:
        return [Tile((0, 0, width, height), EVERYWHERE)]
    rows, columns = (_along(length, config.tile, config.overlap) for length in (height, width))
    return [
        Tile((x1, y1, x2, y2), (left, top, right, bottom))
        for y1, y2, top, bottom in rows
        for x1, x2, left, right in columns
    ]


def centred_in(boxes: np.ndarray, region: Region, margin: float = 0) -> np.ndarray:
    """Return a mask of the boxes whose centre is inside `region`, or within `margin` pixels of it."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((centres + margin >= region[:2]) & (centres - margin < region[2:])).all(axis=1)


def _along(length: int, side: int, overlap: int) -> list[tuple[int, int, float, float]]:
    """Place the fewest evenly spaced tiles along one axis that overlap by at least `overlap` pixels.

    Return the start and end of each tile, followed by the start and end of its core.
    """
    side = min(side, length)
    count = -(-(length - overlap) // (side - overlap)) if length > side else 1
    starts = [(length - side) * i // max(1, count - 1) for i in range(count)]
    borders = [-inf, *((first + side + second) / 2 for first, second in pairwise(starts)), inf]
    return [(start, start + side, *core) for start, core in zip(starts, pairwise(borders), strict=True)]
