"""Pictures of an object with the anchors that FreeAnchor prefers for it."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.images.reduced import read_resized
from frcnn.data.records import Record
from frcnn.explain.preferences import Preference
from frcnn.structures.geometry import GeometricTransform

ANCHOR_CROP_SIDE = 240


class Crop(NamedTuple):
    """A small picture of one object and its anchors."""

    data: str  # a JPEG in base64
    caption: str
    image: str  # the class and the image that the object is from


def anchor_crops(preference: Preference, classes: Sequence[str]) -> list[Crop]:
    """Return one picture of the object's anchors with the highest IoU, and one of its preferred anchors."""
    record, position = preference.record, preference.position
    by_iou, learnt = preference.by_iou, preference.learnt
    box, name = record.objects.boxes[position], classes[record.objects.labels[position]]
    drawn = np.vstack([box, by_iou.boxes, learnt.boxes])
    frame = np.concatenate([drawn[:, :2].min(0), drawn[:, 2:].max(0)])
    return [
        Crop(
            _crop(record, box, choice.boxes, frame, ANCHOR_CROP_SIDE),
            f"{title}: IoU {choice.iou:.2f}, likelihood {choice.likelihood:.2f}",
            f"{name} in {record.id}",
        )
        for title, choice in (("Highest IoU", by_iou), ("Preferred", learnt))
    ]


def _crop(
    record: Record, box: np.ndarray, anchors: Iterable[np.ndarray], frame: np.ndarray, size: int
) -> str:
    """Return a square around `frame` as a base64 JPEG, with the object in red and the anchors in blue."""
    side = max((frame[2:] - frame[:2]).max() * 1.05, 1.6 * (box[2:] - box[:2]).max(), 32)
    corner = (frame[:2] + frame[2:] - side) / 2
    to_crop = GeometricTransform.crop_and_resize((*corner, *(corner + side)), (size, size))
    # The square may reach past the image's edges, so find the part of the crop that the image covers.
    covered = to_crop.move_boxes(np.array([0, 0, record.width, record.height])).round().clip(0, size)
    x1, y1, x2, y2 = covered.astype(int).tolist()
    image = Image.new("RGB", (size, size), "#eef1f5")
    if x1 < x2 and y1 < y2:
        pixels = read_resized(record, (y2 - y1, x2 - x1), to_crop.inverse().move_boxes(covered).tolist())
        image.paste(Image.fromarray(pixels), (x1, y1))
    outlines = [(box, "#ff2d55", 2), *((each, "#0a84ff", 1 if i else 3) for i, each in enumerate(anchors))]
    for corners, color, width in outlines:
        outline = to_crop.move_boxes(corners) + np.array([-1, -1, 1, 1])
        ImageDraw.Draw(image).rectangle(outline.tolist(), outline=color, width=width)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
