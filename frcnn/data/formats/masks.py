"""Making `Mask` shapes from the forms in which labelling tools store masks."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from frcnn.data.formats.entries import EXPORT_AGAIN
from frcnn.data.problems import BadFile
from frcnn.structures import rle
from frcnn.structures.geometry import IDENTITY, GeometricTransform
from frcnn.structures.shapes import Mask

MAX_MASK_PIXELS = 1 << 29
MAX_IDS = 20_000  # a picture with more values, or with a new value in every fourth pixel, is a photograph
COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}+[0-O])++")
VOID = 255  # the id that VOC gives to the border of an object
VOID_COLOR = [224, 224, 192]


def mask_from_runs(runs: Any, size: Any, placement: GeometricTransform = IDENTITY) -> Mask:
    """Return the mask that COCO's `counts` and `size` describe, or raise a `BadFile`.

    `runs` is compressed text, or the lengths of the runs, column by column and starting with background.
    """
    try:
        height, width = map(int, size)
        if isinstance(runs, str):
            lengths = rle.run_lengths(runs).tolist() if COMPRESSED_RUNS.fullmatch(runs) else []
        else:
            lengths = [int(length) for length in runs]
    except (TypeError, ValueError, OverflowError):
        lengths = []
    if not lengths or min(lengths) < 0 or min(height, width) < 1:
        raise BadFile("is not a valid run-length encoding", EXPORT_AGAIN)
    _check_size(height, width)
    if sum(lengths) != height * width:
        cause = (
            f"has runs of {sum(lengths):,} pixels in all, which do not fill its size of {height * width:,}"
        )
        raise BadFile(cause, EXPORT_AGAIN)
    if isinstance(runs, str):
        return Mask({"size": [height, width], "counts": runs}, placement)
    return Mask(rle.from_runs(lengths, (height, width)), placement)


def mask_from_picture(content: bytes, placement: GeometricTransform = IDENTITY) -> Mask:
    """Return the mask in an image file, or raise a `BadFile`. Black and transparent are the background."""
    pixels = packed_colors(open_picture(content)) > 0
    return Mask(rle.from_pixels(pixels, 0, 0, pixels.shape), placement)


def open_picture(content: bytes) -> Image.Image:
    """Return the decoded image file of a mask, or raise a `BadFile`."""
    try:
        picture = Image.open(io.BytesIO(content))
        _check_size(picture.height, picture.width)
        picture.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadFile("cannot be decoded as an image", EXPORT_AGAIN) from error
    return picture


def packed_colors(picture: Image.Image) -> np.ndarray:
    """Return each pixel's colour `[H, W]` as the number 0xRRGGBB. A transparent pixel is 0."""
    red, green, blue, alpha = np.moveaxis(np.asarray(picture.convert("RGBA")), 2, 0)
    return (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * (alpha > 0)


def masks_by_id(picture: Image.Image, has_void: bool = False) -> dict[int, Mask]:
    """Return a mask of the whole image for each id in a picture, in the order of the ids. 0 is background.

    An id is a grey value, an index into a palette, or a colour. The id 255 is background too if `has_void` is
    set or if it has VOC's colour for it, unless the ids run up to it.
    """
    is_indexed = len(picture.getbands()) == 1
    masks = masks_by_value(np.asarray(picture) if is_indexed else packed_colors(picture))
    colors = _voc_colors()
    if not is_indexed and masks.keys() <= colors.keys():
        masks, has_void = {colors[color]: mask for color, mask in masks.items()}, True
    has_void = has_void or (picture.getpalette() or [])[3 * VOID :] == VOID_COLOR
    if has_void and VOID - 1 not in masks:
        masks.pop(VOID, None)
    return dict(sorted(masks.items()))


def masks_by_value(values: np.ndarray, placement: GeometricTransform = IDENTITY) -> dict[int, Mask]:
    """Return the mask of each value in `values` `[H, W]` except 0. The pixels are visited only once."""
    flat = values.ravel("F")
    borders = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [len(flat)]])
    order = np.argsort(flat[borders[:-1]], kind="stable")
    distinct, firsts = np.unique(flat[borders[order]], return_index=True)
    if len(distinct) > min(MAX_IDS, 16 + len(flat) // 4) or (distinct % 1 != 0).any():
        cause = f"has {len(distinct):,} different values, so it is not a mask of ids"
        raise BadFile(cause, "Give each object one whole number, and save the mask without smoothing.")
    masks = {}
    for value, own in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True):
        if value:
            changes = np.column_stack([borders[own], borders[own + 1]]).ravel()
            masks[int(value)] = Mask(rle.from_changes(changes, values.shape), placement)
    return masks


def brush_alpha(stream: Sequence[int], height: int, width: int) -> np.ndarray:
    """Return how opaque each pixel `[H, W]` of a Label Studio brush is.

    The brush is an RGBA image in a stream of bits: a header, and then runs of one value or of listed values.
    """
    bits, position = "".join(f"{byte:08b}" for byte in stream), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise BadFile("has a brush mask whose data is cut short", EXPORT_AGAIN)
        return int(bits[position - count : position], 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise BadFile(f"has a brush mask of {total // 4:,} pixels for a {width}×{height} image", EXPORT_AGAIN)
    _check_size(height, width)
    values, done = np.zeros(total, np.uint8), 0
    while done < total:
        repeated, length = take(1), take(length_bits[take(2)]) + 1
        run = [min(255, take(value_bits)) for _ in range(1 if repeated else length)]
        if any(run):
            values[done : done + length] = run
        done += length
    return values.reshape(height, width, 4)[..., 3]


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_MASK_PIXELS:
        raise BadFile(
            f"is over the limit of {MAX_MASK_PIXELS:,} pixels for a mask", "Cut the image into parts."
        )


def _voc_colors() -> dict[int, int]:
    """Return the index of each colour in VOC's palette, whose bits are those of the index, spread out."""
    places = [1 << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8)]
    colors = (np.arange(256)[:, None] >> np.arange(8) & 1) @ places
    return {color: index for index, color in enumerate(colors.tolist())}
