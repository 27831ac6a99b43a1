"""Image files: their size without decoding, and their pixels as 8-bit RGB."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from frcnn.data.files import read_bytes
from frcnn.data.problems import BadFile
from frcnn.data.records import Record
from frcnn.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".webp",
        ".tif",
        ".tiff",
        ".gif",
        ".ppm",
        ".pgm",
        ".jp2",
    }
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts"})
MAX_PIXELS = 500_000_000
MAX_IMAGE_BYTES = 2 << 30
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would refuse real aerial images

FROM_BGR = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}
REPLACE = "Replace the image, or remove it and its labels."
UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


class Header(NamedTuple):
    height: int  # as a viewer shows it, after EXIF rotation
    width: int
    orientation: int

    @property
    def sideways(self) -> bool:
        return self.orientation >= 5


def read_header(path: str) -> Header:
    """Also finds files that were cut short or damaged, decoding only those that look suspect."""
    too_large = BadFile(f"is over the limit of {MAX_PIXELS // 10**6} megapixels", "Cut the image into tiles.")
    try:
        with Image.open(path) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise too_large
            orientation = _orientation(image)
            if not _looks_whole(image):
                read_image(path, 1)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "damaged, cut short or not an image"
        raise BadFile(f"unreadable image ({reason})", REPLACE) from error
    return Header(width, height, orientation) if orientation >= 5 else Header(height, width, orientation)


def read_image(path: str, orientation: int) -> np.ndarray:
    """`[H, W, 3]` uint8 RGB, turned by the EXIF code `orientation`."""
    data = np.frombuffer(read_bytes(path, MAX_IMAGE_BYTES), np.uint8)
    pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if data.size else None
    if pixels is None:
        raise BadFile("unreadable image (damaged, cut short or not an image)", REPLACE)
    if pixels.ndim == 3 and pixels.shape[2] in FROM_BGR:
        in_place = pixels.dtype == np.uint8  # which spares a large image a copy
        order = [2, 1, 0, 3][: pixels.shape[2]]
        pixels = cv2.cvtColor(pixels, FROM_BGR[pixels.shape[2]], pixels) if in_place else pixels[..., order]
    return to_rgb(UPRIGHT[orientation](pixels))


def record_pixels(record: Record) -> np.ndarray:
    """The record's image, `[H, W, 3]` uint8 RGB."""
    if record.path is None:
        raise UserError(f"The image of '{record.id}' is missing. Put it under data.root.")
    try:
        pixels = read_image(record.path, record.orientation)
    except BadFile as error:
        raise UserError(f"{record.path}: {error}") from error
    if pixels.shape[:2] != (record.height, record.width):
        raise UserError(f"{record.path} is no longer {record.width}×{record.height}. Restore the file.")
    return pixels


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # so too for TIFF, which both libraries turn upright by themselves
        return 1
    code = image.getexif().get(ExifTags.Base.Orientation)
    return code if code in UPRIGHT else 1


def _looks_whole(image: ImageFile.ImageFile) -> bool:
    if image.format in ("JPEG", "MPO"):
        assert image.fp is not None
        image.fp.seek(-2, 2)
        if image.fp.read() != b"\xff\xd9":
            image.load()  # raises on a cut file, which OpenCV might fill with grey
        return True
    if image.format == "PNG":
        try:
            image.verify()
        except (OSError, SyntaxError):
            return False
        return True
    return False


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """`[H, W, 3]` uint8, from grey, RGB or RGBA of any depth."""
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return _to_8_bits(np.atleast_3d(pixels)[..., :1]).repeat(3, axis=2)
    rgb = _to_8_bits(pixels[..., :3])
    if pixels.shape[2] == 4 and (alpha := _to_8_bits(pixels[..., 3:])).min() < alpha.max():
        rgb = (255 - (255 - rgb).astype(np.uint16) * alpha // 255).astype(np.uint8)  # shown on white
    return np.require(rgb, requirements=["C", "W"])


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels

    def bands() -> Iterator[np.ndarray]:  # a large image as floats would fill the memory
        for band in np.array_split(pixels, min(len(pixels), 1 + (pixels.size >> 22))):
            yield np.nan_to_num(band.astype(np.float32), posinf=0, neginf=0)

    extremes = [float(value) for band in bands() for value in (band.min(), band.max())]
    low, high = min(*extremes, 0.0), max(extremes)
    # Cameras store 10, 12 or 14 bits in 16-bit files. Dividing those by 257 would leave them black.
    depths = (8, 10, 12, 14, 16) if pixels.dtype.kind in "ui" else (1, 8)
    scale = 255 / (next((2**bits - 1 for bits in depths if high < 2**bits), high) - low)
    return np.concatenate([((band - low) * scale).round().clip(0, 255).astype(np.uint8) for band in bands()])
