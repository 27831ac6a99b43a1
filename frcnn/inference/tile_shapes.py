"""The parts of tile merging that work on masks and rotated boxes. Both kinds are compared as pixels."""

from collections.abc import Sequence

import numpy as np

from frcnn.structures.geometry import Window
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_from_pixels, rasterise
from frcnn.structures.shapes import Corners, Mask, Shape


def detected_shapes(found: Instances) -> Sequence[Shape]:
    """Return the mask or the rotated box of each detection, or nothing if they have only upright boxes."""
    if found.corners is not None:
        return list(map(Corners, found.corners))
    return [] if found.shapes is None else found.shapes.tolist()


def iou_inside(first: Shape, second: Shape, boxes: np.ndarray) -> float:
    """Return the IoU of two shapes, counting only the pixels in the box around all `boxes` `[N, 4]`."""
    window = _window_around(boxes)
    one, other = rasterise(first, window), rasterise(second, window)
    return int((one & other).sum()) / max(1, int((one | other).sum()))


def stitched(pieces: Instances, tiles: np.ndarray, margin: float) -> Mask:
    """Return the pixels of an object that several tiles each saw a piece of.

    The pieces are ranked by their score times their box's area. A piece adds pixels only outside the tiles
    of the better pieces, so a loose piece or a small corner cannot spoil what a better one saw.

    Args:
        pieces: The N detections. Each box is cut to its tile.
        tiles: `[N, 4]`, the window of each piece's tile.
        margin: The width of a tile's rim in pixels. A piece is unreliable there, so others may add to it.
    """
    order = np.argsort(-pieces.scores * (pieces.boxes[:, 2:] - pieces.boxes[:, :2]).prod(axis=1))
    pieces, tiles = pieces[order], tiles[order]
    left, top, right, bottom = _window_around(pieces.boxes)
    pixels, is_settled = np.zeros((2, bottom - top, right - left), bool)

    def part(box: Sequence[float] | np.ndarray) -> tuple[slice, slice]:
        x1, y1, x2, y2 = np.subtract(box, (left, top) * 2).round().clip(min=0).astype(int)
        return slice(y1, y2), slice(x1, x2)

    for shape, box, tile in zip(detected_shapes(pieces), pieces.boxes, tiles, strict=True):
        window = _window_around(box[None])
        pixels[part(window)] |= rasterise(shape, window) & ~is_settled[part(window)]
        is_settled[part(tile + np.array([margin, margin, -margin, -margin]))] = True
    return mask_from_pixels(pixels, left, top)


def _window_around(boxes: np.ndarray) -> Window:
    (left, top), (right, bottom) = np.floor(boxes[:, :2].min(axis=0)), np.ceil(boxes[:, 2:].max(axis=0))
    return int(left), int(top), int(right), int(bottom)
