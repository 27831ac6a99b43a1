"""Reading an image at a smaller size, without decoding all of its pixels where the format allows that.

A JPEG can be decoded directly at a half, a quarter or an eighth of its size, which is several times faster.
Other formats are decoded whole.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.orientation import upright_pixels
from frcnn.data.records import Record
from frcnn.structures.geometry import IDENTITY, GeometricTransform

JPEG_REDUCTIONS = (8, 4, 2)
MAX_FILTERED_PIXELS = 30_000_000  # Pillow would copy a larger image, so OpenCV shrinks it first


class ReducedImage(NamedTuple):
    """An upright image that may have been decoded at a fraction of its size."""

    pixels: np.ndarray  # [h, w, 3] uint8 RGB
    # The transform from full-size coordinates to `pixels`. It is more than a ratio of sizes, because the last
    # row and column of a reduced JPEG can reach past the image's edge.
    placement: GeometricTransform

    def resize(self, window: Sequence[float], size: Sequence[int]) -> np.ndarray:
        """Return the box `window` of the full-size image, resized to `size` (height, width)."""
        box = self.placement.move_boxes(np.array(window, float))
        # Cut the window out first, with a margin for the filter, so that the rest is not copied.
        margin = np.ceil((box[2:] - box[:2]) / size[::-1]) + 1
        x1, y1 = np.floor(box[:2] - margin).clip(min=0).astype(int).tolist()
        x2, y2 = np.ceil(box[2:] + margin).astype(int).tolist()
        part = self.pixels[y1:y2, x1:x2]
        height, width = sides = part.shape[:2]
        if height * width > MAX_FILTERED_PIXELS:
            sides = min(height, 4 * size[0]), min(width, 4 * size[1])
            part = cv2.resize(part, sides[::-1], interpolation=cv2.INTER_AREA)
        cut = GeometricTransform.crop_and_resize((x1, y1, x1 + width, y1 + height), sides)
        box = cut.move_boxes(box).clip(0, sides[::-1] * 2)
        return np.array(
            Image.fromarray(part).resize((size[1], size[0]), Image.Resampling.BILINEAR, tuple(box))
        )


def read_reduced(record: Record, shrink: float) -> ReducedImage:
    """Return the record's image, with each side divided by at most `shrink`.

    Raises:
        UnreadableImage: The file is damaged, or has changed since the dataset was read.
    """
    reduction = next((factor for factor in JPEG_REDUCTIONS if factor <= shrink), 1)
    reduced = _reduced_jpeg(record, reduction) if reduction > 1 else None
    return reduced or ReducedImage(record_pixels(record), IDENTITY)


def read_resized(record: Record, size: Sequence[int], window: Sequence[float] | None = None) -> np.ndarray:
    """Return the record's image, or a part of it, resized with an antialiased bilinear filter.

    Args:
        record: The image to read.
        size: The height and width of the result, which is uint8 RGB.
        window: A box inside the upright image. The default is the whole image.

    Example:
        thumbnail = read_resized(record, (96, 128))
    """
    x1, y1, x2, y2 = window = (0, 0, record.width, record.height) if window is None else window
    return read_reduced(record, min((y2 - y1) / size[0], (x2 - x1) / size[1])).resize(window, size)


def read_preview(record: Record, long_side: int) -> tuple[np.ndarray, GeometricTransform]:
    """Return the image shrunk to a longer side of at most `long_side`, and the transform for its boxes."""
    scale = min(1, long_side / max(record.height, record.width))
    size = max(1, round(record.height * scale)), max(1, round(record.width * scale))
    whole = 0, 0, record.width, record.height
    return read_resized(record, size), GeometricTransform.crop_and_resize(whole, size)


def _reduced_jpeg(record: Record, reduction: int) -> ReducedImage | None:
    """Return None unless the file is a sound grey or colour JPEG. Full decoding handles every other case."""
    if record.path is None or record.source is not None:
        return None
    to_stored = GeometricTransform.exif_rotation(record.orientation, (record.height, record.width)).inverse()
    width, height = (record.height, record.width) if to_stored.swap_axes else (record.width, record.height)
    if min(width, height) < reduction:
        return None
    with suppress(OSError, ValueError, SyntaxError), Image.open(record.path, formats=["JPEG"]) as image:
        if image.mode in ("RGB", "L") and image.size == (width, height):
            if not (draft := image.draft("RGB", (width // reduction, height // reduction))):
                return None
            scale = draft[1][2] / width
            stored = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
            pixels = upright_pixels(stored, record.orientation)
            to_upright = GeometricTransform.exif_rotation(record.orientation, pixels.shape[:2])
            placement = to_stored.then(GeometricTransform(scale=(scale, scale))).then(to_upright)
            return ReducedImage(pixels, placement)
    return None
