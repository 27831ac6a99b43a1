"""Reading a smaller copy or a part of an image, without decoding all of its pixels.

A JPEG can be decoded directly at a half, a quarter or an eighth of its size, and decoding can stop below the
last row that is needed. Other formats are decoded whole.
"""

import io
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageFile

from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.orientation import upright_pixels
from frcnn.data.records import Record
from frcnn.structures.geometry import IDENTITY, GeometricTransform

JPEG_REDUCTIONS = (8, 4, 2)
JPEG_BLOCK = 16  # the pixels of one block depend on each other
MAX_FILTERED_PIXELS = 30_000_000  # Pillow would copy a larger image, so OpenCV shrinks it first


class ReducedImage(NamedTuple):
    """An upright image that may be only a part of the whole, and at a fraction of its size."""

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


def read_reduced(record: Record, shrink: float, window: Sequence[float] | None = None) -> ReducedImage:
    """Return the record's image, with each side divided by at most `shrink`.

    With the box `window`, the result may hold only that part of the image and a margin around it.

    Raises:
        UnreadableImage: The file is damaged, or has changed since the dataset was read.
    """
    reduction = next((factor for factor in JPEG_REDUCTIONS if factor <= shrink), 1)
    x1, y1, x2, y2 = window = (0, 0, record.width, record.height) if window is None else window
    reduced = None
    if reduction > 1 or 2 * (x2 - x1) * (y2 - y1) < record.width * record.height:  # or nothing is saved
        margin = 2 * shrink + JPEG_BLOCK
        reduced = _read_jpeg(record, reduction, np.add(window, [-margin, -margin, margin, margin]))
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
    shrink = min((y2 - y1) / size[0], (x2 - x1) / size[1])
    return read_reduced(record, shrink, window).resize(window, size)


def read_preview(record: Record, long_side: int) -> tuple[np.ndarray, GeometricTransform]:
    """Return the image shrunk to a longer side of at most `long_side`, and the transform for its boxes."""
    scale = min(1, long_side / max(record.height, record.width))
    size = max(1, round(record.height * scale)), max(1, round(record.width * scale))
    whole = 0, 0, record.width, record.height
    return read_resized(record, size), GeometricTransform.crop_and_resize(whole, size)


def _read_jpeg(record: Record, reduction: int, window: np.ndarray) -> ReducedImage | None:
    """Return the box `window` of the record's image, decoded at 1 / `reduction` of its size.

    The result is None unless the file is a sound grey or colour JPEG. Full decoding handles all other files.
    """
    to_stored = GeometricTransform.exif_rotation(record.orientation, (record.height, record.width)).inverse()
    width, height = (record.height, record.width) if to_stored.swap_axes else (record.width, record.height)
    if record.path is None or record.source is not None or min(width, height) < reduction:
        return None
    box = to_stored.move_boxes(window).clip(0, (width, height) * 2)
    with suppress(OSError, ValueError, SyntaxError), Image.open(record.path, formats=["JPEG"]) as whole:
        if whole.mode not in ("RGB", "L") or whole.size != (width, height):
            return None
        image = _top_rows(whole, math.ceil(box[3]))
        draft = image.draft("RGB", (width // reduction, max(1, image.height // reduction)))
        scale = draft[1][2] / width if draft else 1
        (x1, y1), (x2, y2) = np.floor(box[:2] * scale).tolist(), np.ceil(box[2:] * scale).tolist()
        part = image if (x2 - x1, y2 - y1) == image.size else image.crop((x1, y1, x2, y2))
        stored = np.array(part if part.mode == "RGB" else part.convert("RGB"))
        pixels = upright_pixels(stored, record.orientation)
        to_part = GeometricTransform(scale=(scale, scale), offset=(-x1, -y1))
        to_upright = GeometricTransform.exif_rotation(record.orientation, pixels.shape[:2])
        return ReducedImage(pixels, to_stored.then(to_part).then(to_upright))
    return None


def _top_rows(jpeg: ImageFile.ImageFile, rows: int) -> ImageFile.ImageFile:
    """Return the JPEG with its height lowered to `rows` in the header, which makes the decoder stop there.

    A progressive JPEG is returned whole, because it does not store its rows in order.
    """
    if rows >= jpeg.height:
        return jpeg
    assert jpeg.fp is not None
    scan_start = jpeg.fp.tell()
    jpeg.fp.seek(0)
    data = bytearray(jpeg.fp.read())
    # A baseline frame header holds its marker, its length, the bit depth, the height and the width.
    frame = struct.pack(">HHBHH", 0xFFC0, 8 + 3 * len(jpeg.getbands()), 8, jpeg.height, jpeg.width)
    if (start := data.rfind(frame, 0, scan_start)) < 0:
        return jpeg
    struct.pack_into(">H", data, start + 5, rows)
    return Image.open(io.BytesIO(data), formats=["JPEG"])
