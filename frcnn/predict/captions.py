"""Wording the captions of a drawing, and placing them where they hide no small object."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from frcnn.predict.fonts import legible
from frcnn.structures.instances import Instances

Color = tuple[int, int, int]
SMALL_AREA = 8  # a caption may overlap only an object whose box is at least this many times as large


def detection_captions(
    detections: Instances, classes: Sequence[str], track_ids: np.ndarray | None = None
) -> list[str]:
    """Return a caption such as "fish 0.82" for each detection, or "#7 fish 0.82" if it is on a track."""
    ids = np.zeros(len(detections), int) if track_ids is None else track_ids
    return [
        f"#{track} " * int(track > 0) + f"{classes[label][:55]} {score:.2f}"
        for label, score, track in zip(detections.labels, detections.scores, ids, strict=True)
    ]


def draw_captions(
    image: Image.Image, objects: Instances, captions: Sequence[str], colors: Sequence[Color], unit: int
) -> None:
    """Draw each caption at the first free place beside its object, and leave out those that have none.

    A place is free if it lies inside the image, and overlaps no small object and no earlier caption. The
    letters are 12 times `unit` pixels high.
    """
    canvas, height = ImageDraw.Draw(image), 16 * unit
    areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(1)
    taken = np.zeros((0, 4))
    for index, (caption, color) in enumerate(zip(captions, colors, strict=True)):
        text, font = legible(caption[:70], 12 * unit, stand_in=f"[class {objects.labels[index]}]")
        width = math.ceil(font.getlength(text)) + 4 * unit
        obstacles = np.concatenate([objects.boxes[areas < SMALL_AREA * width * height], taken])
        for left, top in _places(objects[index], width, height):
            left = max(0, min(left, image.width - width))
            place = np.array([left, top, left + width, top + height])
            overlaps = (obstacles[:, :2] < place[2:]).all(1) & (obstacles[:, 2:] > place[:2]).all(1)
            if 0 <= top <= image.height - height and not overlaps.any():
                taken = np.vstack([taken, place])
                canvas.rectangle((left, top, left + width - 1, top + height - 1), color)
                canvas.text((left + 2 * unit, top + unit), text, fill="black", font=font)
                break


def _places(one: Instances, width: int, height: int) -> list[tuple[int, int]]:
    """Return the top left corners to try for one object's caption: above, inside, below, right and left."""
    box = one.boxes[0]
    x1, y1, x2, y2 = math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])
    top_x, bottom_x, right_y, left_y = x1, x1, y1, y1
    if one.corners is not None:  # a rotated box touches each side of its upright box at one corner
        x, y = one.corners[0].round().astype(int).T
        top_x, bottom_x = x[y == y.min()].min(), x[y == y.max()].min()
        right_y, left_y = y[x == x.max()].min(), y[x == x.min()].min()
    return [(top_x, y1 - height), (top_x, y1), (bottom_x, y2), (x2, right_y), (x1 - width, left_y)]
