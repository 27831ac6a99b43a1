"""Turning an image's pixels upright, as its EXIF orientation says."""

import cv2
import numpy as np

from frcnn.structures.geometry import EXIF_ORIENTATIONS

FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}  # by whether x and y are reversed


def upright_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the pixels as a viewer shows them, given the pixels as the file stores them."""
    swap, reverse_x, reverse_y = EXIF_ORIENTATIONS[orientation]
    if pixels.dtype != np.uint8:  # OpenCV does not support every type
        turned = pixels.swapaxes(0, 1) if swap else pixels
        return turned[:: -1 if reverse_y else 1, :: -1 if reverse_x else 1]
    # NumPy would make the same copy byte by byte, which takes longer than decoding a JPEG.
    if swap:
        pixels = cv2.transpose(pixels)
    if reverse_x or reverse_y:
        pixels = cv2.flip(pixels, FLIP_CODES[reverse_x, reverse_y], pixels if swap else None)
    return pixels
