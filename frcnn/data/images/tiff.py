"""TIFF files of grey or colour bands, in any type, layout and compression."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from frcnn.data.problems import BadFile
from frcnn.structures.geometry import EXIF_ORIENTATIONS

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_DECODED_BYTES = 8 << 30


class TiffLayout(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int
    bands: int  # that are used: grey, RGB or RGBA
    unused_bands: int
    bands_first: bool
    in_pages: bool  # the image is spread over all pages; otherwise it is the first


@contextmanager
def _damage_as_value_error() -> Iterator[None]:
    """tifffile trusts the numbers in a file's tags, so a wrong one fails in any of these ways."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, TypeError, struct.error) as error:
        raise ValueError("damaged TIFF tags") from error


@_damage_as_value_error()
def read_layout(path: str) -> TiffLayout | None:
    """None where the values are not intensities: a palette, CMYK or a fax is an ordinary 8-bit picture."""
    with TiffFile(path) as file:
        page, series = file.pages.first, file.series[0]
        code = page.tags.valueof("Orientation")
        # Microscopes store a page for each channel, and tifffile one for each row of an [H, W, C] array.
        rows = file.is_shaped and series.ndim == 3 and page.ndim == 2 and series.shape[2] < series.shape[0]
        in_pages = series.axes == "CYX" or (rows and series.shape[2] <= 16)
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG  # decodes to RGB
    if (
        not (is_jpeg or page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB))
        or page.bitspersample == 1
    ):
        return None
    whole = series if in_pages else page
    if whole.nbytes > MAX_DECODED_BYTES:
        raise BadFile(f"is over the limit of {MAX_DECODED_BYTES >> 30} GiB decoded", "Save fewer bands.")
    bands_first = whole.axes in ("SYX", "CYX")
    height, width, count = (*whole.shape[1:], whole.shape[0]) if bands_first else (*whole.shape, 1)[:3]
    has_alpha = count == 4 and page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    bands = 4 if has_alpha else 3 if count >= 3 else 1
    orientation = int(code) if code in EXIF_ORIENTATIONS else 1
    return TiffLayout(height, width, orientation, bands, count - bands, bands_first, in_pages)


@_damage_as_value_error()
def decode(data: bytes, layout: TiffLayout) -> np.ndarray:
    """`[H, W, layout.bands]`, as stored."""
    with TiffFile(io.BytesIO(data)) as file:
        pixels = (file.series[0] if layout.in_pages else file.pages.first).asarray(maxworkers=1)
    if pixels.dtype.kind == "c":
        raise BadFile("holds complex numbers", "Save their magnitude.")
    return np.atleast_3d(np.moveaxis(pixels, 0, 2) if layout.bands_first else pixels)[..., : layout.bands]
