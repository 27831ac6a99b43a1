"""From values of any type and number of bands to 8-bit RGB."""

from collections.abc import Iterator

import numpy as np

PixelRange = tuple[float, float]  # the values that become 0 and 255


def to_rgb(pixels: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """`[H, W, 3]` uint8, from grey, RGB or RGBA. Without a range, a deeper image is scaled by its own."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] < 3:
        return _to_8_bits(pixels[..., :1], pixel_range).repeat(3, axis=2)
    rgb = _to_8_bits(pixels[..., :3], pixel_range)
    if pixels.shape[2] == 4 and _is_transparency(alpha := _to_8_bits(pixels[..., 3:], None)):
        rgb = (255 - (255 - rgb).astype(np.uint16) * alpha // 255).astype(np.uint8)  # shown on white
    return np.require(rgb, requirements=["C", "W"])


def full_scale(highest: float, is_integer: bool) -> float:
    """The white of the fewest bits that hold `highest`. Cameras store 10, 12 or 14 bits in 16-bit files."""
    depths = (8, 10, 12, 14, 16) if is_integer else (1, 8)
    return next((2**bits - 1 for bits in depths if highest < 2**bits), highest)


def _is_transparency(band: np.ndarray) -> bool:
    """Writers mark any fourth band as alpha, infrared too. True alpha is mostly opaque or clear."""
    return bool(band.min() < band.max() and ((band == 0) | (band == 255)).mean() >= 0.5)


def _to_8_bits(pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels

    def strips() -> Iterator[np.ndarray]:  # a large image as floats would fill the memory
        for strip in np.array_split(pixels, min(len(pixels), 1 + (pixels.size >> 22))):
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
