"""Labelled images as Python sees them: what `frcnn.dataset` gives, and what a caller's own data holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Sample(NamedTuple):
    """One image with its N objects. frcnn gives arrays, and takes tensors, lists and PIL images too."""

    image: Any  # [H, W, 3] uint8 RGB
    boxes: Any  # [N, 4] x1, y1, x2, y2 in pixels
    labels: Any  # [N] indices into the classes, from 0
    path: str | None = None


class Data(NamedTuple):
    """`train` and `val` need only a length and indexing, as a torch Dataset has."""

    train: Sequence[Sample]
    val: Sequence[Sample] | None  # None holds a share of `train` out
    classes: Sequence[str]


Transform = Callable[[Sample], Sample]
