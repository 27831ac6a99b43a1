"""Reading TIFF files of grey or colour bands, in any number type, layout and compression."""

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
    """How a TIFF file stores its image."""

    height: int  # as stored
    width: int
    orientation: int
    bands: int  # how many are used: 1 for grey, 3 for RGB or 4 for RGBA
    unused_bands: int
    bands_first: bool
    in_pages: bool  # True if the image is spread over all pages, and False if it is the first page


@contextmanager
def _damage_as_value_error() -> Iterator[None]:
    """Turn the many errors that tifffile raises for a damaged tag into `ValueError`."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, TypeError, struct.error) as error:
        raise ValueError("damaged TIFF tags") from error


@_damage_as_value_error()
def read_layout(path: str) -> TiffLayout | None:
    """Return the file's layout, or None for a palette, CMYK or one-bit image, which OpenCV decodes."""
    with TiffFile(path) as file:
        page, series = file.pages.first, file.series[0]
        code = page.tags.valueof("Orientation")
        # Microscopes store a page for each channel, and tifffile a page for each row of an [H, W, C] array.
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
        raise BadFile(
            f"is over the limit of {MAX_DECODED_BYTES >> 30} GiB when decoded", "Save it with fewer bands."
        )
    bands_first = whole.axes in ("SYX", "CYX")
    height, width, count = (*whole.shape[1:], whole.shape[0]) if bands_first else (*whole.shape, 1)[:3]
    has_alpha = count == 4 and page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    bands = 4 if has_alpha else 3 if count >= 3 else 1
    orientation = int(code) if code in EXIF_ORIENTATIONS else 1
    return TiffLayout(height, width, orientation, bands, count - bands, bands_first, in_pages)


@_damage_as_value_error()
def decode(data: bytes, layout: TiffLayout) -> np.ndarray:
    """Return the values `[H, W, layout.bands]` as the file stores them, without its rotation."""
    with TiffFile(io.BytesIO(data)) as file:
        pixels = (file.series[0] if layout.in_pages else file.pages.first).asarray(maxworkers=1)
    if pixels.dtype.kind == "c":
        raise BadFile("holds complex numbers", "Save their magnitude instead.")
    return np.atleast_3d(np.moveaxis(pixels, 0, 2) if layout.bands_first else pixels)[..., : layout.bands]
