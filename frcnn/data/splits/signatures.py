"""A short description of an image that survives re-saving, resizing and renaming."""

import hashlib
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import Image

from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.read_ahead import may_decode_in_threads
from frcnn.data.problems import Problem
from frcnn.data.records import Record
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent

SIDE, BOXES = 12, 4
SIGNATURE = np.dtype(
    [
        ("luma", "u1", (SIDE, SIDE)),
        ("chroma", "u1", (4, 4, 2)),
        ("boxes", "<u2", (BOXES, 4)),  # a sample of the objects, in 65535ths of the image's sides
        ("objects", "<u2"),
        ("checksum", "<u4"),  # of the pixels; 0 for an image that is blank or missing, which matches nothing
    ]
)
NO_SIGNATURES = np.zeros(0, SIGNATURE)
CHUNK, THREADS = 200, 8
Pixels = tuple[np.ndarray, tuple[float, float, float, float] | None]  # and the part that the image covers


def sign(
    records: Sequence[Record], progress: Progress = silent, problems: list[Problem] | None = None
) -> np.ndarray:
    """`[N]` signatures. Files that cannot be decoded are added to `problems`."""
    signatures = np.zeros(len(records), SIGNATURE)

    def fill(index: int) -> Problem | None:
        record = records[index]
        try:
            signatures[index] = _signature(_reduced_jpeg(record) or (record_pixels(record), None), record)
        except UserError as error:
            if record.path:
                cause, _, fix = str(error).removeprefix(record.path).lstrip(": ").rpartition(". ")
                return Problem(record.path, cause, fix, fatal=True)
        return None

    threaded = may_decode_in_threads(records)
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(records), CHUNK):
            chunk = range(first, min(first + CHUNK, len(records)))
            found = list(filter(None, pool.map(fill, chunk) if threaded else map(fill, chunk)))
            if problems is not None:
                problems += found
            progress("Looking for copies", chunk.stop, len(records))
    return signatures


def without_thumbnails(signatures: np.ndarray) -> np.ndarray:
    """With a hash in place of each thumbnail. They show nothing, and match exact copies alone."""
    hashed = np.zeros_like(signatures)
    hashed["checksum"] = signatures["checksum"]
    digests = b"".join(hashlib.sha256(luma.tobytes()).digest()[:SIDE] for luma in signatures["luma"])
    hashed["luma"][:, 0] = np.frombuffer(digests, np.uint8).reshape(-1, SIDE)
    return hashed


def relative_boxes(record: Record) -> np.ndarray:
    """`[N, 4]`, as fractions of the image's sides."""
    return record.clipped_boxes()[record.objects.usable] / np.array(
        [record.width, record.height] * 2, np.float32
    )


def _reduced_jpeg(record: Record) -> Pixels | None:
    """A plain JPEG decodes several times faster at a fraction of its size."""
    if record.path and record.orientation == 1 and record.path.lower().endswith((".jpg", ".jpeg")):
        with suppress(OSError, ValueError, SyntaxError), Image.open(record.path) as image:
            if image.mode in ("RGB", "L") and (draft := image.draft("RGB", (8 * SIDE, 8 * SIDE))):
                return np.asarray(image.convert("RGB")), draft[1]
    return None


def _signature(image: Pixels, record: Record) -> tuple[Any, ...]:
    pixels, extent = np.ascontiguousarray(image[0]), image[1]
    cells = np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR, extent, 16))
    colors = cv2.cvtColor(cells, cv2.COLOR_RGB2YCrCb)
    chroma = cv2.resize(colors[..., 1:], (4, 4), interpolation=cv2.INTER_AREA)
    blank = (cells == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all()

    boxes = relative_boxes(record)
    sample = np.zeros((BOXES, 4))
    sample[: len(boxes)] = boxes[np.linspace(0, len(boxes) - 1, min(BOXES, len(boxes)), dtype=int)]
    checksum = 0 if blank else zlib.crc32(pixels.data) or 1
    return colors[..., 0], chroma, (sample * 65535).round(), min(len(boxes), 65535), checksum
