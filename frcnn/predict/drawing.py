"""Drawing boxes and captions on images."""

import colorsys
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.images.reduced import read_preview
from frcnn.data.records import Box, Record
from frcnn.inference.opening import DEFAULT_THRESHOLD
from frcnn.predict.fonts import legible
from frcnn.structures.instances import Instances

MAX_JPEG_SIDE = 65500
EXAMPLE_SIDE = 800  # the longer side of a picture of a validation image
MIN_AREA_PER_CAPTION = 10_000  # in square pixels; with less for each box, captions would hide the image


def class_color(label: int) -> tuple[int, int, int]:
    """Return the RGB colour of a class. Steps of the golden ratio keep the hues of nearby classes apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str], long_side: int
) -> Image.Image:
    """Return the image resized to a longer side of `long_side`, with a box and a caption for each object.

    A caption that would overlap an earlier one is left out. A very crowded image gets no captions.
    """
    scale = long_side / max(pixels.shape[:2])
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    if scale != 1:
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    image = Image.fromarray(pixels)
    room = math.sqrt(long_side**2 / max(1, len(boxes)) / MIN_AREA_PER_CAPTION)
    unit = max(1, round(min(long_side / 1000, room)))  # in pixels; lines and letters are multiples of it
    canvas = ImageDraw.Draw(image)
    objects = list(zip((boxes * scale).tolist(), labels.tolist(), captions, strict=True))
    for box, label, _ in objects:
        canvas.rectangle(box, outline=class_color(label), width=2 * unit if room >= 1 else 1)
    if room < 1:
        return image

    captioned: list[Box] = []
    for (x, y, _, bottom), label, caption in objects:
        text, font = legible(caption[:60], 12 * unit, stand_in=f"[class {label}]")
        width, height = font.getlength(text) + 4 * unit, 16 * unit
        left = max(0, min(x, image.width - width))
        # A caption goes above its box. At the top of the image, it goes below a small box and in a large one.
        top = y - height if y >= height else bottom if bottom - y < 3 * height else y
        if not any(
            left < x2 and x1 < left + width and top < y2 and y1 < top + height for x1, y1, x2, y2 in captioned
        ):
            captioned.append((left, top, left + width, top + height))
            canvas.rectangle(captioned[-1], class_color(label))
            canvas.text((left + 2 * unit, top + unit), text, fill="black", font=font)
    return image


def draw_at_full_size(pixels: np.ndarray, detections: Instances, classes: Sequence[str]) -> Image.Image:
    """Return the image at its own size, with each detection's box, class name and score."""
    return _draw_detections(pixels, detections, classes, min(max(pixels.shape[:2]), MAX_JPEG_SIDE))


def draw_examples(
    records: Sequence[Record], results: Sequence[Instances], classes: Sequence[str], count: int
) -> list[Image.Image]:
    """Return small pictures of up to `count` of the images, with their confident detections.

    An image without a confident detection shows its best three, so that early training can be judged too.
    """
    pictures = []
    for index in spread(len(records), count):
        pixels, to_preview = read_preview(records[index], EXAMPLE_SIDE)
        scores = results[index].scores
        shown = results[index][np.argsort(-scores)[: int((scores >= DEFAULT_THRESHOLD).sum()) or 3]]
        pictures.append(_draw_detections(pixels, shown.transformed(to_preview), classes, EXAMPLE_SIDE))
    return pictures


def spread(length: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices into a list of `length` items."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def _draw_detections(
    pixels: np.ndarray, detections: Instances, classes: Sequence[str], long_side: int
) -> Image.Image:
    captions = [
        f"{classes[label][:55]} {score:.2f}"
        for label, score in zip(detections.labels, detections.scores, strict=True)
    ]
    return draw_boxes(pixels, detections.boxes, detections.labels, captions, long_side)
