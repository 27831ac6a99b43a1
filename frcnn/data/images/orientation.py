"""Turning an image's pixels upright, as its EXIF orientation says."""

import numpy as np

from frcnn.structures.geometry import EXIF_ORIENTATIONS


def upright_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the pixels as a viewer shows them, given the pixels as the file stores them."""
    swap, reverse_x, reverse_y = EXIF_ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if swap else pixels)[:: -1 if reverse_y else 1, :: -1 if reverse_x else 1]
