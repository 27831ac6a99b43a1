"""Reading image files: the header, which gives the size and reveals damage, and the pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from frcnn.data.discovery.files import read_bytes
from frcnn.data.images import tiff
from frcnn.data.images.limits import MAX_IMAGE_BYTES, OVER_THE_LIMIT, TooLarge, check_size
from frcnn.data.images.orientation import upright_pixels
from frcnn.data.images.pixels import PixelRange, to_rgb
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box, Record
from frcnn.structures.geometry import EXIF_ORIENTATIONS, GeometricTransform
from frcnn.utils.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".avif"}
    | {".tif", ".tiff", ".gif", ".ppm", ".pgm", ".jp2"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".f4v", ".ogv"}
    | {".ts", ".mts", ".m2ts", ".m2v", ".vob", ".3gp", ".3g2", ".mxf", ".dv", ".dav", ".y4m", ".ivf"}
    | {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
)
FROM_BGR = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
REPLACE = "Replace the image, or remove it and its labels."


class UnreadableImage(UserError):
    """An image of a dataset cannot be decoded. `problem` holds the file, the cause and the fix."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)  # as the argument, it survives being sent from a worker process
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem.file}: {self.problem.cause}. {self.problem.action}"


class Header(NamedTuple):
    """What is known of an image file before its pixels are used."""

    height: int  # as a viewer shows it, after EXIF rotation
    width: int
    orientation: int = 1  # the EXIF code
    bit_depth: int = 8
    unused_bands: int = 0  # how many bands a TIFF has beyond grey, RGB or RGBA
    missing: Box | None = None  # the area that a truncated JPEG lacks; all zeros if no pixel is missing


def read_header(path: str) -> Header:
    """Return the header of an image file. A sound JPEG or PNG is not decoded.

    Raises:
        BadFile: The file is damaged, or is over a limit.
    """
    with _as_bad_file():
        with Path(path).open("rb") as file:
            start = file.read(32)
            if file.seek(0, io.SEEK_END) > MAX_IMAGE_BYTES:
                raise TooLarge(f"is over the limit of {MAX_IMAGE_BYTES >> 30} GiB for an image file")
        if start.startswith(tiff.SIGNATURES) and (layout := tiff.read_layout(path)):
            check_size(layout.height, layout.width)
            depth = 8 * _decode(path).itemsize
            stored = Header(layout.height, layout.width, layout.orientation, depth, layout.unused_bands)
        else:
            with Image.open(path) as image:
                check_size(image.height, image.width)
                stored = Header(image.height, image.width, _orientation(image))
                if start.startswith(JPEG_START):
                    stored = stored._replace(missing=_missing_part(path, image))
                elif image.format == "PNG" and _verifies(image):
                    stored = stored._replace(bit_depth=max(8, start[24]))  # in the IHDR chunk
                else:
                    stored = stored._replace(bit_depth=8 * _decode(path).itemsize)
    upright = stored._replace(height=stored.width, width=stored.height) if stored.orientation >= 5 else stored
    if stored.missing:
        rotation = GeometricTransform.exif_rotation(stored.orientation, (upright.height, upright.width))
        return upright._replace(missing=tuple(rotation.move_boxes(np.array(stored.missing)).tolist()))
    return upright


def read_values(path: str, orientation: int) -> np.ndarray:
    """Return grey, RGB or RGBA values in the file's own type, turned by the EXIF code `orientation`."""
    with _as_bad_file():
        return upright_pixels(_decode(path), orientation)


def read_image(path: str, orientation: int, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return the image as `[H, W, 3]` uint8 RGB, turned by the EXIF code `orientation`."""
    with _as_bad_file():
        return to_rgb(read_values(path, orientation), pixel_range)


def stated_pixels(path: Path) -> int:
    """Return the number of pixels that the header states, or the file's size if Pillow cannot read it."""
    try:
        with _as_bad_file(), Image.open(path) as image:
            return image.width * image.height
    except BadFile:
        return path.stat().st_size if path.is_file() else 0


def record_pixels(record: Record) -> np.ndarray:
    """Return the record's whole image, upright, as `[H, W, 3]` uint8 RGB."""
    if record.source is not None:
        return record.source.pixels()
    if record.path is None:
        raise UserError(f"The image of '{record.id}' is missing. Put it under data.root.")
    try:
        pixels = read_image(record.path, record.orientation, record.pixel_range)
        if pixels.shape[:2] != (record.height, record.width):
            raise BadFile(f"is no longer {record.width}×{record.height} pixels", "Restore the file.")
    except BadFile as error:
        raise UnreadableImage(error.at(record.path)) from error
    return pixels


@contextmanager
def _as_bad_file() -> Iterator[None]:
    """Turn the errors of the image libraries into `BadFile`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLarge(OVER_THE_LIMIT) from error
    except (MemoryError, OSError, SyntaxError, ValueError, RuntimeError, cv2.error) as error:
        if isinstance(error, MemoryError) or getattr(error, "code", None) == cv2.Error.StsNoMem:
            raise TooLarge("is too large for this machine's free memory") from error
        reason = getattr(error, "strerror", None) or "damaged, cut short or not an image"
        raise BadFile(f"unreadable image ({reason})", REPLACE) from error


def _decode(path: str) -> np.ndarray:
    """Return grey, RGB or RGBA values as the file stores them, without its EXIF rotation."""
    data = read_bytes(path, MAX_IMAGE_BYTES)
    if data.startswith(tiff.SIGNATURES) and (layout := tiff.read_layout(path)):
        return tiff.decode(data, layout)
    if data.startswith(JPEG_START) and not data.endswith(JPEG_END):
        return _decode_with_pillow(data + JPEG_END)  # OpenCV would print a warning
    if data[4:8] == b"ftyp":  # AVIF, which only some builds of OpenCV read
        return _decode_with_pillow(data)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED) if data else None
    if pixels is None:
        raise ValueError("OpenCV cannot decode it")
    if pixels.ndim == 2 or pixels.shape[2] not in FROM_BGR:
        return pixels
    if pixels.dtype == np.uint8:
        return cv2.cvtColor(pixels, FROM_BGR[pixels.shape[2]], pixels)  # in place, to spare a copy
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _decode_with_pillow(data: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(data)) as image:
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # also true of a TIFF, which Pillow and OpenCV turn upright themselves
        return 1
    code = image.getexif().get(ExifTags.Base.Orientation)
    return code if code in EXIF_ORIENTATIONS else 1


def _verifies(image: ImageFile.ImageFile) -> bool:
    try:
        image.verify()
    except (OSError, SyntaxError):
        return False
    return True


def _missing_part(path: str, jpeg: ImageFile.ImageFile) -> Box | None:
    """Return the area that a truncated JPEG lacks, or None if the file is complete.

    The file is decoded with two different endings. A pixel is missing if it differs between the two results,
    or if it is part of the grey that the decoder fills the end of the image with.
    """
    assert jpeg.fp is not None
    scan_start, (image_width, image_height) = jpeg.fp.tell(), jpeg.size
    jpeg.fp.seek(-2, 2)
    if jpeg.fp.read() == JPEG_END:
        return None
    data = read_bytes(path, MAX_IMAGE_BYTES)
    if JPEG_END in data[scan_start:]:  # phones append a video clip or their own data to a complete image
        try:
            jpeg.draft(None, (1, 1))  # the smallest size is enough to show that all of it decodes
            jpeg.load()
            return None
        except OSError:
            pass
    if data.endswith(bytes(16)):  # space that a download reserved and never filled
        data = data.rstrip(b"\0")
    data = data.removesuffix(b"\xff")
    ended, continued = (
        _decode_with_pillow(data + more + JPEG_END) for more in (b"", bytes(range(254, 0, -1)))
    )
    missing, grey = (ended != continued).any(2), (ended == 128).all(2)
    if missing.any() and jpeg.info.get("progressive"):  # each scan adds detail to the whole image
        return 0, 0, image_width, image_height
    missing |= np.logical_and.accumulate(grey.ravel()[::-1])[::-1].reshape(grey.shape)
    x, y, width, height = cv2.boundingRect(missing.view(np.uint8))
    return (x, y, image_width, image_height) if width and height else (0, 0, 0, 0)
