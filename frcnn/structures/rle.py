"""COCO's run-length encoding (RLE) of masks, converted without making an array of the whole image.

An RLE has a `size` and `counts`. The counts are the lengths of the runs of equal pixels, column by column and
starting with background. They are compressed into text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as codec

from frcnn.structures.geometry import Size, Window

Rle = Mapping[str, Any]
MAX_COORDINATE = 1 << 18  # pycocotools lists five points for each pixel of an outline


def from_runs(runs: Sequence[int], size: Size) -> dict[str, Any]:
    """Return the RLE that has these run lengths, which must add up to the number of pixels."""
    return _as_text(codec.frPyObjects({"size": list(size), "counts": runs}, *size))


def from_polygons(parts: Sequence[np.ndarray], size: Size) -> dict[str, Any]:
    """Return the RLE of the pixels that pycocotools fills for any of the polygons `[P, 2]`."""
    flat = [part.clip(-MAX_COORDINATE, MAX_COORDINATE).ravel().tolist() for part in parts if len(part) > 2]
    if not flat:
        return from_runs([size[0] * size[1]], size)
    filled = codec.frPyObjects(flat, *size)
    return _as_text(codec.merge(filled) if len(filled) > 1 else filled[0])


def from_pixels(pixels: np.ndarray, left: int, top: int, size: Size) -> dict[str, Any]:
    """Return the RLE of an image of `size` that is empty except for `pixels` `[h, w]` at `left, top`."""
    height, width = pixels.shape
    columns = np.zeros((width, height + 2), bool)
    columns[:, 1:-1] = pixels.T
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), height + 1)
    changes, repeats = np.unique((x + left) * size[0] + y + top, return_counts=True)
    return from_changes(changes[repeats == 1], size)  # a run may go on at the top of the next column


def from_changes(changes: np.ndarray, size: Size) -> dict[str, Any]:
    """Return the RLE in which a new run starts at each pixel index in `changes`, counted by columns."""
    total = size[0] * size[1]
    return from_runs(np.diff(changes[changes < total], prepend=0, append=total).tolist(), size)


def run_lengths(counts: str) -> np.ndarray:
    """Return the run lengths in compressed `counts`. Text that is not an RLE gives meaningless numbers.

    Each character holds five bits of a signed number, and a sixth bit that says whether more follow. From the
    fourth number on, each is the difference from the length of the previous run of the same value.
    """
    digits = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    last = np.flatnonzero(digits < 32)
    lengths = ((digits[last] & 31) ^ 16) - 16
    (longer,) = (digits[last - 1] >= 32).nonzero()
    places = last[longer] - 1
    while len(longer):
        lengths[longer] = lengths[longer] * 32 + (digits[places] & 31)
        goes_on = (places > 0) & (digits[places - 1] >= 32)
        longer, places = longer[goes_on], places[goes_on] - 1
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


def window(rle: Rle) -> Window:
    """Return the smallest window that holds the mask's pixels. It is empty for an empty mask."""
    left, top, width, height = map(int, codec.toBbox(dict(rle)).tolist())
    return left, top, left + width, top + height


def cropped_pixels(rle: Rle) -> tuple[np.ndarray, int, int]:
    """Return the pixels `[h, w]` inside the mask's `window`, and the window's left and top."""
    left, top, right, bottom = window(rle)
    height, width = bottom - top, right - left
    lengths = run_lengths(rle["counts"])
    x, y = np.divmod(lengths.cumsum()[:-1:2], rle["size"][0])
    filled = lengths[1::2]
    starts, filled = ((x - left) * height + y - top)[filled > 0], filled[filled > 0]
    borders = np.zeros(2 * len(starts) + 2, np.int64)
    borders[1:-1:2], borders[2::2], borders[-1] = starts, starts + filled, height * width
    values = np.zeros(len(borders) - 1, bool)
    values[1::2] = True
    return values.repeat(borders[1:] - borders[:-1]).reshape(width, height).T, left, top


def area(rle: Rle) -> int:
    """Return the number of pixels in the mask."""
    return int(codec.area(dict(rle)))


def shared_area(first: Rle, second: Rle) -> int:
    """Return the number of pixels that are in both of two masks of the same size."""
    return area(codec.merge([dict(first), dict(second)], intersect=True))


def _as_text(rle: Rle) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}
