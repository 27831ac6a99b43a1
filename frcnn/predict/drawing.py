"""Boxes drawn on images."""

import colorsys
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.images.decoding import record_pixels
from frcnn.data.records import Record
from frcnn.predict.fonts import legible
from frcnn.structures.instances import Instances

MAX_SIDE = 65500  # of a JPEG
SHOWN_SCORE = 0.5
CAPTION_ROOM = 10_000  # square pixels for each box; with less, captions would hide the picture


def class_color(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str], long_side: int
) -> Image.Image:
    """The image at `long_side`. Lines and text grow with it."""
    scale = long_side / max(pixels.shape[:2])
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    if scale != 1:
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    image = Image.fromarray(pixels)
    room = math.sqrt(long_side**2 / max(1, len(boxes)) / CAPTION_ROOM)
    unit = max(1, round(min(long_side / 1000, room)))  # of lines and letters
    canvas = ImageDraw.Draw(image)
    drawn = list(zip((boxes * scale).tolist(), labels.tolist(), captions, strict=True))
    for box, label, _ in drawn:
        canvas.rectangle(box, outline=class_color(label), width=2 * unit if room >= 1 else 1)
    captioned: list[tuple[float, float, float, float]] = []
    for (x, y, _, bottom), label, caption in drawn if room >= 1 else ():
        text, font = legible(caption[:60], 12 * unit, stand_in=f"[class {label}]")
        width, height = font.getlength(text) + 4 * unit, 16 * unit
        left = max(0, min(x, image.width - width))
        top = y - height if y >= height else bottom if bottom - y < 3 * height else y
        if not any(
            left < x2 and x1 < left + width and top < y2 and y1 < top + height for x1, y1, x2, y2 in captioned
        ):
            captioned.append((left, top, left + width, top + height))
            canvas.rectangle(captioned[-1], class_color(label))
            canvas.text((left + 2 * unit, top + unit), text, fill="black", font=font)
    return image


def draw_detections(
    pixels: np.ndarray, result: Instances, classes: Sequence[str], long_side: int
) -> Image.Image:
    captions = [
        f"{classes[label][:55]} {score:.2f}"
        for label, score in zip(result.labels, result.scores, strict=True)
    ]
    return draw_boxes(pixels, result.boxes, result.labels, captions, long_side)


def draw_prediction(pixels: np.ndarray, result: Instances, classes: Sequence[str]) -> Image.Image:
    """At the image's own size."""
    return draw_detections(pixels, result, classes, min(max(pixels.shape[:2]), MAX_SIDE))


def draw_result(record: Record, result: Instances, classes: Sequence[str]) -> Image.Image:
    """The confident detections or, while a young model has none, its best three."""
    shown = np.argsort(-result.scores)[: int((result.scores >= SHOWN_SCORE).sum()) or 3]
    return draw_detections(record_pixels(record), result[shown], classes, long_side=800)


def draw_examples(
    records: Sequence[Record], results: Sequence[Instances], classes: Sequence[str], count: int
) -> list[Image.Image]:
    return [draw_result(records[i], results[i], classes) for i in spread(len(records), count)]


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly over a list."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()
