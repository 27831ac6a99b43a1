"""Making `Mask` shapes from the forms in which labelling tools store masks.

A mask that cannot be decoded gives None, so that its object still trains as a box.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle_codec

from frcnn.structures.geometry import IDENTITY, GeometricTransform
from frcnn.structures.shapes import Mask

MAX_MASK_PIXELS = 1 << 29


def mask_from_pixels(pixels: np.ndarray, placement: GeometricTransform = IDENTITY) -> Mask:
    """Return the mask of the non-zero values of `pixels`, which is `[H, W]`."""
    return _as_mask(rle_codec.encode(np.asfortranarray(pixels != 0, np.uint8)), placement)


def mask_from_runs(runs: Any, size: Any, placement: GeometricTransform = IDENTITY) -> Mask | None:
    """Return the mask that COCO's `counts` and `size` describe.

    `runs` is compressed text, or the lengths of the runs, column by column and starting with background.
    """
    try:
        height, width = map(int, size)
        if min(height, width) < 1 or height * width > MAX_MASK_PIXELS:
            return None
        if isinstance(runs, str):
            return Mask({"size": [height, width], "counts": runs}, placement)
        lengths = [int(length) for length in runs]
    except (TypeError, ValueError, OverflowError):
        return None
    if sum(lengths) != height * width or min(lengths) < 0:
        return None
    rle = rle_codec.frPyObjects({"size": [height, width], "counts": lengths}, height, width)
    return _as_mask(rle, placement)


def mask_from_picture(content: bytes, placement: GeometricTransform = IDENTITY) -> Mask | None:
    """Return the mask in an image file. The object is what is neither black nor transparent."""
    try:
        with Image.open(io.BytesIO(content)) as picture:
            if picture.width * picture.height > MAX_MASK_PIXELS:
                return None
            pixels = np.asarray(picture.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return mask_from_pixels(pixels[..., :3].any(axis=2) & (pixels[..., 3] > 0), placement)


def brush_pixels(rle: Sequence[int], height: int, width: int) -> np.ndarray:
    """Return the `[H, W]` pixels that a Label Studio brush has painted.

    The brush is an RGBA image in a stream of bits: a header, and then runs of one value or of listed values.
    """
    bits, position = "".join(f"{byte:08b}" for byte in rle), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, done = np.zeros(total, bool), 0
    while done < total:
        repeated, length = take(1), take(length_bits[take(2)]) + 1
        values[done : done + length] = (
            take(value_bits) if repeated else [take(value_bits) for _ in range(length)]
        )
        done += length
    return values.reshape(height, width, 4)[..., 3]


def _as_mask(rle: dict[str, Any], placement: GeometricTransform) -> Mask:
    return Mask({"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}, placement)
