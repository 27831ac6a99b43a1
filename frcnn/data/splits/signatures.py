"""Signatures: small descriptions of images, from which copies and look-alikes can be recognised.

A signature holds thumbnails of its image, so it is private data. It is saved only in the run folder.
"""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from frcnn.data.images.decoding import UnreadableImage
from frcnn.data.images.read_ahead import may_decode_in_threads
from frcnn.data.images.reduced import read_reduced
from frcnn.data.problems import Problem
from frcnn.data.records import Record
from frcnn.data.splits.names import sequence_place
from frcnn.utils.progress import Progress, silent

COARSE, FINE = 12, 24  # the sides of the two thumbnails, in cells
GRAIN = 8  # single pixels are sampled on a grid with this side
BOXES = 4  # the most objects that a signature holds
COARSE_FIELDS = [  # Weights of format 2 hold these fields alone.
    ("luma", "u1", (COARSE, COARSE)),
    ("chroma", "u1", (4, 4, 2)),
    ("boxes", "<u2", (BOXES, 4)),  # a sample of the objects, in 65535ths of the image's sides
    ("objects", "<u2"),  # the number of objects
    ("checksum", "<u4"),  # of the pixels; 0 for a blank or missing image, which matches nothing
]
SIGNATURE = np.dtype(
    [
        *COARSE_FIELDS,
        ("fine_luma", "u1", (FINE, FINE)),
        ("fine_chroma", "u1", (COARSE, COARSE, 2)),
        ("grain", "u1", (GRAIN, GRAIN)),  # of a JPEG only: the luma of single pixels, with their noise
        ("encoding", "<u4"),  # a checksum of the size, file format and JPEG tables; 0 for format 2
        ("place", "<u8"),  # sorts the images of one numbered sequence next to each other; 0 for other images
    ]
)
NO_SIGNATURES = np.zeros(0, SIGNATURE)
CHUNK, THREADS = 200, 8


class SignedImages(NamedTuple):
    """Records with their signatures."""

    records: Sequence[Record]
    signatures: np.ndarray

    def subset(self, indices: Iterable[int]) -> "SignedImages":
        chosen = list(indices)
        return SignedImages([self.records[index] for index in chosen], self.signatures[chosen])

    def without(self, indices: Iterable[int]) -> "SignedImages":
        return self.subset(sorted(set(range(len(self.records))).difference(indices)))


def sign(
    records: Sequence[Record], progress: Progress = silent, problems: list[Problem] | None = None
) -> np.ndarray:
    """Return a signature for each record. Files that cannot be decoded are added to `problems`."""
    signatures = np.zeros(len(records), SIGNATURE)

    def fill(index: int) -> Problem | None:
        try:
            if records[index].path or records[index].source:
                _describe(records[index], signatures[index])
        except UnreadableImage as error:
            return error.problem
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


def _describe(record: Record, signature: np.void) -> None:
    """Fill in the fields of one signature."""
    image = read_reduced(record, min(record.height, record.width) // (8 * COARSE))
    pixels, whole = np.ascontiguousarray(image.pixels), (0, 0, record.width, record.height)
    for prefix, side, chroma_side in (("", COARSE, 4), ("fine_", FINE, COARSE)):
        cells = image.resize(whole, (side, side))
        colors = cv2.cvtColor(cells, cv2.COLOR_RGB2YCrCb)
        signature[f"{prefix}luma"] = colors[..., 0]
        signature[f"{prefix}chroma"] = cv2.resize(
            colors[..., 1:], (chroma_side,) * 2, interpolation=cv2.INTER_AREA
        )
    is_blank = (cells == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all()
    signature["checksum"] = 0 if is_blank else zlib.crc32(pixels.data) or 1

    file_format, jpeg_tables = _file_encoding(record)
    encoding = record.height, record.width, file_format, jpeg_tables, bool((signature["chroma"] == 128).all())
    signature["encoding"] = zlib.crc32(ascii(encoding).encode()) or 1
    if jpeg_tables:
        rows, columns = (np.linspace(0, side - 1, GRAIN + 2, dtype=int)[1:-1] for side in pixels.shape[:2])
        signature["grain"] = cv2.cvtColor(pixels[rows[:, None], columns], cv2.COLOR_RGB2GRAY)

    boxes = record.clipped_boxes()[record.objects.usable] / ([record.width, record.height] * 2)
    sample = boxes[np.linspace(0, len(boxes) - 1, min(BOXES, len(boxes)), dtype=int)]
    signature["boxes"][: len(sample)] = (sample * 65535).round()
    signature["objects"] = min(len(boxes), 65535)
    if place := sequence_place(record):
        signature["place"] = zlib.crc32(ascii(place.pattern).encode()) << 32 | place.number % (1 << 32)


def _file_encoding(record: Record) -> tuple[str, list[int]]:
    """Return the file's format and, for a JPEG, the values of its quantisation tables."""
    if record.path and not record.source:
        with suppress(OSError, ValueError, SyntaxError), Image.open(record.path) as image:
            tables = getattr(image, "quantization", {}).values()
            return str(image.format), [int(value) for table in tables for value in table]
    return "", []
