"""The public types for labelled images. `frcnn.dataset` returns them, and `frcnn.train` accepts them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Sample(NamedTuple):
    """One image with its N objects. frcnn returns arrays, and also accepts tensors, lists and PIL images.

    Example:
        sample = frcnn.Sample(Image.open("cat.jpg"), boxes=[[10, 20, 110, 90]], labels=[0])
    """

    image: Any  # [H, W, 3] uint8 RGB
    boxes: Any  # [N, 4] x1, y1, x2, y2 in pixels
    labels: Any  # [N] indices into the classes, from 0
    path: str | None = None  # the image's file, if it has one


class Data(NamedTuple):
    """A dataset of samples. `train` and `val` need a length and indexing, like a PyTorch dataset.

    Example:
        frcnn.train("custom", data=frcnn.Data(train=samples, val=None, classes=["cat", "dog"]))
    """

    train: Sequence[Sample]
    val: Sequence[Sample] | None  # with None, a share of `train` is held out for validation
    classes: Sequence[str]  # the names, in the order of the labels and without a background class


Transform = Callable[[Sample], Sample]
