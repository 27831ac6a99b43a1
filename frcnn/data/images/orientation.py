"""EXIF orientation: from pixels and boxes as stored to the image as a viewer shows it."""

import numpy as np

# For each code: whether the axes are swapped, and then whether x and y are reversed.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def upright_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, reverse_x, reverse_y = ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if swap else pixels)[:: -1 if reverse_y else 1, :: -1 if reverse_x else 1]


def upright_boxes(boxes: np.ndarray, height: int, width: int, orientation: int) -> np.ndarray:
    """`[N, 4]` boxes on the stored image, whose size is given."""
    swap, reverse_x, reverse_y = ORIENTATIONS[orientation]
    x1, y1, x2, y2 = boxes.T
    if swap:
        x1, y1, x2, y2, height, width = y1, x1, y2, x2, width, height
    if reverse_x:
        x1, x2 = width - x2, width - x1
    if reverse_y:
        y1, y2 = height - y2, height - y1
    return np.stack([x1, y1, x2, y2], axis=1)


def stored_boxes(boxes: np.ndarray, height: int, width: int, orientation: int) -> np.ndarray:
    """`[N, 4]` boxes on the upright image, whose size is given."""
    return upright_boxes(boxes, height, width, {6: 8, 8: 6}.get(orientation, orientation))
