"""The public types for labelled images. `frcnn.dataset` returns them, and `frcnn.train` accepts them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self


class _SampleTuple(NamedTuple):
    image: Any  # [H, W, 3] uint8 RGB
    boxes: Any  # [N, 4] x1, y1, x2, y2 in pixels
    labels: Any  # [N] indices into the classes, from 0
    path: str | None  # the image's file, if it has one


class Sample(_SampleTuple):
    """One image with its N objects. frcnn returns arrays, and also accepts tensors, lists and PIL images.

    A sample unpacks as `image, boxes, labels, path` for every task.

    Args:
        image: `[H, W, 3]` uint8 RGB.
        boxes: `[N, 4]`, as `x1, y1, x2, y2` in pixels. None takes the boxes around the masks or the corners.
        labels: `[N]` indices into the classes, from 0.
        path: The image's file, if it has one.
        masks: For `task=masks`, bool `[N, H, W]`. The mask of an object that has only a box is empty.
        corners: For `task=rotated`, `[N, 4, 2]`. frcnn returns them clockwise, and accepts any order.

    Example:
        sample = frcnn.Sample(Image.open("cat.jpg"), boxes=[[10, 20, 110, 90]], labels=[0])
    """

    masks: Any = None
    corners: Any = None

    def __new__(
        cls,
        image: Any,
        boxes: Any,
        labels: Any,
        path: str | None = None,
        masks: Any = None,
        corners: Any = None,
    ) -> Self:
        sample = super().__new__(cls, image, boxes, labels, path)
        sample.masks, sample.corners = masks, corners
        return sample

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with new values for the given fields, which may include `masks` and `corners`."""
        return type(self)(**self._asdict() | vars(self) | changes)


class Data(NamedTuple):
    """A dataset of samples. `train` and `val` need a length and indexing, like a PyTorch dataset.

    Example:
        frcnn.train("custom", data=frcnn.Data(train=samples, val=None, classes=["cat", "dog"]))
    """

    train: Sequence[Sample]
    val: Sequence[Sample] | None  # with None, a share of `train` is held out for validation
    classes: Sequence[str]  # the names, in the order of the labels and without a background class


Transform = Callable[[Sample], Sample]
