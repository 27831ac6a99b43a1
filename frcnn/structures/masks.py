"""Converting between shapes and pixels.

Every function works on one object's own window, so memory never grows with objects × image pixels. A pixel
belongs to a shape if its centre does, and polygons are filled exactly as pycocotools fills them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np

from frcnn.structures import rle
from frcnn.structures.geometry import IDENTITY, GeometricTransform, Size, Window, point_bounds
from frcnn.structures.shapes import Mask, Shape

EMPTY_MASK = Mask({"size": [1, 1], "counts": "1"})


def mask_from_pixels(pixels: np.ndarray, left: int = 0, top: int = 0) -> Mask:
    """Return the mask of the non-zero values of `pixels` `[h, w]`, whose first pixel is at `left, top`.

    Example:
        >>> pixel_window(mask_from_pixels(np.ones((2, 3), bool), 10, 20), (100, 100))
        (10, 20, 13, 22)
    """
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not len(rows):
        return EMPTY_MASK
    cropped = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    placement = GeometricTransform(offset=(int(left + columns[0]), int(top + rows[0])))
    return Mask(rle.from_pixels(cropped, 0, 0, cropped.shape), placement)


def paste(probabilities: np.ndarray, box: Sequence[float] | np.ndarray, image_size: Size) -> Mask:
    """Return the mask that a mask head predicts, in the image's pixels.

    The probabilities are interpolated bilinearly at the centres of the pixels, with zeros around them. A
    pixel belongs to the mask if its value is at least 0.5.

    Args:
        probabilities: `[M, M]`, stretched over `box`.
        box: `x1, y1, x2, y2` in the image's pixels.
        image_size: The height and width that the mask is cut to.

    Example:
        >>> mask_area(paste(np.ones((28, 28)), (2, 2, 6, 7), (10, 10)), (10, 10))
        20
    """
    x1, y1, x2, y2 = map(float, box)
    if not (x2 > x1 and y2 > y1):
        return EMPTY_MASK
    left, top, right, bottom = _whole_pixels((x1, y1, x2, y2), image_size)

    def weights(first: int, last: int, start: float, end: float, cells: int) -> np.ndarray:
        positions = (np.arange(first, last) + 0.5 - start) / (end - start) * cells - 0.5
        return (1 - np.abs(positions[:, None] - np.arange(cells))).clip(min=0).astype(np.float32)

    rows, columns = probabilities.shape
    down, across = weights(top, bottom, y1, y2, rows), weights(left, right, x1, x2, columns)
    return mask_from_pixels(down @ probabilities.astype(np.float32) @ across.T >= 0.5, left, top)


def rasterise(shape: Shape, window: Window) -> np.ndarray:
    """Return which pixels `[h, w]` of the whole-pixel `window`, given as `x1, y1, x2, y2`, the shape covers.

    Example:
        >>> rasterise(mask_from_pixels(np.ones((1, 2), bool), 5, 5), (4, 5, 8, 6)).tolist()
        [[False, True, True, False]]
    """
    x1, y1, x2, y2 = map(int, window)
    result = np.zeros((y2 - y1, x2 - x1), bool)
    if not result.size:
        return result
    mask = _as_mask(shape, (min(x1, 0), min(y1, 0), x2, y2))
    pixels, left, top = rle.cropped_pixels(mask.rle)
    if not pixels.size:
        return result
    matrix = mask.placement.matrix
    linear, offset = matrix[:2, :2], matrix[:2] @ (left, top, 1) - (x1, y1)
    if linear.tolist() == [[1, 0], [0, 1]] and not (offset % 1).any():
        x, y = offset.astype(int).tolist()
        part = pixels[max(0, -y) : max(0, y2 - y1 - y), max(0, -x) : max(0, x2 - x1 - x)]
        result[max(0, y) :, max(0, x) :][: len(part), : part.shape[1]] = part
        return result
    # OpenCV puts a pixel's centre at whole coordinates. The pixels are stored column by column.
    between_centres = np.column_stack([linear[:, ::-1], offset + linear.sum(1) / 2 - 0.5])
    moved = cv2.warpAffine(
        pixels.T.view(np.uint8), between_centres, (x2 - x1, y2 - y1), flags=cv2.INTER_NEAREST
    )
    return moved.view(bool)


def cut_shape(shape: Shape, window: Window) -> Mask:
    """Return the part of a shape that lies inside a whole-pixel window of its image."""
    left, top, right, bottom = pixel_window(shape, (window[3], window[2]))
    left, top = min(max(left, window[0]), right), min(max(top, window[1]), bottom)
    return mask_from_pixels(rasterise(shape, (left, top, right, bottom)), left, top)


def pixel_window(shape: Shape, image_size: Size) -> Window:
    """Return the smallest whole-pixel window of an image of `image_size` that holds the shape's pixels."""
    return _whole_pixels(mask_bounds(_as_mask(shape, (0, 0, image_size[1], image_size[0]))), image_size)


def mask_bounds(mask: Mask) -> list[float]:
    """Return the upright box around a mask. After a free rotation, the box may be larger than needed."""
    return mask.placement.move_boxes(np.array(rle.window(mask.rle), float)).tolist()


def shape_bounds(shape: Shape) -> list[float]:
    """Return the upright box around a mask's pixels, or around an outline's vertices."""
    return (
        mask_bounds(shape) if isinstance(shape, Mask) else point_bounds(np.concatenate(shape.parts)).tolist()
    )


def to_rle(shape: Shape, image_size: Size) -> dict[str, Any]:
    """Return the shape as COCO's compressed RLE for a whole image of `image_size`. `counts` is a string.

    Example:
        >>> to_rle(mask_from_pixels(np.ones((2, 1), bool), 1, 0), (3, 2))
        {'size': [3, 2], 'counts': '321'}
    """
    height, width = map(int, image_size)
    mask = _as_mask(shape, (0, 0, width, height))
    if mask.placement == IDENTITY and list(mask.rle["size"]) == [height, width]:
        return dict(mask.rle)
    window = pixel_window(mask, image_size)
    return rle.from_pixels(rasterise(mask, window), window[0], window[1], (height, width))


def mask_area(shape: Shape, image_size: Size) -> int:
    """Return the number of pixels that the shape covers in an image of `image_size`."""
    return rle.area(to_rle(shape, image_size))


def union(masks: Iterable[Mask]) -> Mask:
    """Return the mask of the pixels that are in any of `masks`."""
    masks = [mask for mask in masks if rle.area(mask.rle)]
    if not masks:
        return EMPTY_MASK
    boxes = np.array([mask_bounds(mask) for mask in masks])
    (left, top), (right, bottom) = np.floor(boxes[:, :2].min(0)), np.ceil(boxes[:, 2:].max(0))
    window = int(left), int(top), int(right), int(bottom)
    pixels = rasterise(masks[0], window)
    for mask in masks[1:]:
        pixels |= rasterise(mask, window)
    return mask_from_pixels(pixels, window[0], window[1])


def _as_mask(shape: Shape, frame: Window) -> Mask:
    """Return a mask as it is, or fill the part of an outline that lies inside the window `frame`."""
    if isinstance(shape, Mask):
        return shape
    left, top, right, bottom = frame
    filled = rle.from_polygons([part - (left, top) for part in shape.parts], (bottom - top, right - left))
    return Mask(filled, GeometricTransform(offset=(left, top)))


def _whole_pixels(box: Sequence[float], image_size: Size) -> Window:
    """Return the smallest window around the part of `box` that lies inside the image."""
    height, width = image_size
    x1, y1, x2, y2 = (
        min(max(0, round(each, 6)), most) for each, most in zip(box, (width, height) * 2, strict=True)
    )
    return math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)
