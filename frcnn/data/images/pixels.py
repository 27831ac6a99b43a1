"""Converting pixel values of any type and number of bands to 8-bit RGB."""

from collections.abc import Iterator

import cv2
import numpy as np

PixelRange = tuple[float, float]  # the values that become 0 and 255


def to_rgb(pixels: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return grey, RGB or RGBA values as `[H, W, 3]` uint8 RGB. Transparent pixels become white.

    Values of more than 8 bits are scaled by `pixel_range`, or by the image's own range if that is None.
    """
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] < 3:
        return cv2.cvtColor(_to_8_bits(pixels[..., :1], pixel_range), cv2.COLOR_GRAY2RGB)
    rgb = _to_8_bits(pixels[..., :3], pixel_range)
    if pixels.shape[2] == 4 and _is_transparency(alpha := _to_8_bits(pixels[..., 3:], None)):
        rgb = rgb.copy()
        for color, opacity in zip(_strips(rgb), _strips(alpha), strict=True):
            color[...] = 255 - (255 - color).astype(np.uint16) * opacity // 255
    return np.require(rgb, requirements=["C", "W"])


def full_scale(highest: float, is_integer: bool) -> float:
    """Return the value of white at the smallest usual bit depth that can hold `highest`.

    Cameras often store 10, 12 or 14 bits in a 16-bit file.
    """
    depths = (8, 10, 12, 14, 16) if is_integer else (1, 8)
    return next((2**bits - 1 for bits in depths if highest < 2**bits), highest)


def _is_transparency(band: np.ndarray) -> bool:
    """Return whether a fourth band is true alpha, in which most pixels are opaque or fully transparent.

    The file's own tag cannot be trusted, because many programs also mark an infrared band as alpha.
    """
    return bool(band.min() < band.max() and ((band == 0) | (band == 255)).mean() >= 0.5)


def _strips(pixels: np.ndarray) -> list[np.ndarray]:
    """Return views of a few rows each. Converting a large image to a wider type at once would fill memory."""
    height, width = pixels.shape[:2]
    return np.array_split(pixels, min(height, 1 + (height * width >> 20)))


def _to_8_bits(pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels

    def strips() -> Iterator[np.ndarray]:
        for strip in _strips(pixels):
            yield strip.astype(np.float64 if pixels.itemsize > 2 else np.float32)

    if pixel_range is None:
        finite = (np.nan_to_num(strip, posinf=0, neginf=0) for strip in strips())
        extremes = [float(value) for strip in finite for value in (strip.min(), strip.max())]
        pixel_range = min(*extremes, 0.0), full_scale(max(extremes), pixels.dtype.kind in "ui")
    low, high = pixel_range
    clipped = (np.nan_to_num(strip, nan=low, posinf=low, neginf=low).clip(low, high) for strip in strips())
    return np.concatenate(
        [((strip - low) * (255 / (high - low))).round().astype(np.uint8) for strip in clipped]
    )
