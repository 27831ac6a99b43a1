"""Drawing boxes, masks and rotated boxes on images."""

import colorsys
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.images.reduced import read_preview
from frcnn.data.records import Record
from frcnn.inference.opening import DEFAULT_THRESHOLD
from frcnn.predict.captions import Color, detection_captions, draw_captions
from frcnn.structures.geometry import GeometricTransform, Size
from frcnn.structures.instances import Instances
from frcnn.structures.masks import paste, pixel_window, rasterise
from frcnn.structures.shapes import Corners, Shape

MAX_JPEG_SIDE = 65500
EXAMPLE_SIDE = 800  # the longer side of a picture of a validation image
MIN_AREA_PER_CAPTION = 10_000  # in square pixels; with less for each box, captions would hide the image
MASK_OPACITY = 100  # out of 255
HUE_SHIFTS = (0, 0.16, -0.16, 0.08, -0.08)


def class_color(label: int) -> Color:
    """Return the RGB colour of a class. Steps of the golden ratio keep the hues of nearby classes apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_objects(
    pixels: np.ndarray, objects: Instances, captions: Sequence[str] | None, long_side: int
) -> Image.Image:
    """Return a resized copy of an image with each object's box, and its mask or rotated box if it has one.

    Args:
        pixels: The image, as `[H, W, 3]` uint8 RGB.
        objects: Labelled or detected objects, in the pixels of the image.
        captions: A text for each object, or None to draw no captions. A caption is left out if it would cover
            a small object or an earlier caption. A very crowded image gets no captions.
        long_side: The longer side of the result.

    Example:
        draw_objects(pixels, objects, [classes[label] for label in objects.labels], 800).show()
    """
    scale = long_side / max(pixels.shape[:2])
    if scale != 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
        objects = objects.transformed(GeometricTransform(scale=(scale, scale)))
    image = Image.fromarray(pixels)
    room = math.sqrt(long_side**2 / max(1, len(objects)) / MIN_AREA_PER_CAPTION)
    unit = max(1, round(min(long_side / 1000, room)))  # in pixels; lines and letters are multiples of it
    canvas = ImageDraw.Draw(image)
    columns = objects.boxes.tolist(), objects.labels.tolist(), _shapes(objects, pixels.shape[:2])
    rows = list(enumerate(zip(*columns, strict=True)))
    for index, (box, label, shape) in reversed(rows):  # the best detection ends up on top
        color, shorter_side = class_color(label), min(box[2] - box[0], box[3] - box[1])
        width = max(1, min(2 * unit, int(shorter_side / 8))) if room >= 1 else 1
        if isinstance(shape, Corners):
            canvas.line(shape.points[[0, 1, 2, 3, 0, 1]].ravel().tolist(), color, width, joint="curve")
        elif shape is None:
            canvas.rectangle(box, outline=color, width=width)
        else:
            _draw_mask(image, shape, _tint(color, index))
            canvas.rectangle(box, outline=color, width=max(1, width // 2))
    if captions is not None and room >= 1:
        draw_captions(image, objects, captions, [class_color(label) for label in columns[1]], unit)
    return image


def draw_at_full_size(
    pixels: np.ndarray, detections: Instances, captions: Sequence[str] | None
) -> Image.Image:
    """Return the result of `draw_objects` at the image's own size."""
    return draw_objects(pixels, detections, captions, min(max(pixels.shape[:2]), MAX_JPEG_SIDE))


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
        captions = detection_captions(shown, classes)
        pictures.append(draw_objects(pixels, shown.transformed(to_preview), captions, EXAMPLE_SIDE))
    return pictures


def spread(length: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices into a list of `length` items."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def _tint(color: Color, index: int) -> Color:
    """Return a colour near the class's, which differs by `index` so that touching masks can be told apart."""
    hue, saturation, value = colorsys.rgb_to_hsv(*color)
    red, green, blue = colorsys.hsv_to_rgb((hue + HUE_SHIFTS[index % len(HUE_SHIFTS)]) % 1, saturation, value)
    return round(red), round(green), round(blue)


def _shapes(objects: Instances, image_size: Size) -> list[Shape | None]:
    """Return the shape to draw for each object, or None for an object that has only an upright box."""
    if objects.corners is not None:
        return [Corners(points) for points in objects.corners]
    if objects.box_masks is not None:  # the targets of a training batch
        has_mask = np.ones(len(objects), bool) if objects.has_mask is None else objects.has_mask
        shares = objects.box_masks / (255 if objects.box_masks.dtype == np.uint8 else 1)
        rows = zip(shares, objects.boxes, has_mask, strict=True)
        return [paste(share, box, image_size) if has else None for share, box, has in rows]
    return [None] * len(objects) if objects.shapes is None else list(objects.shapes)


def _draw_mask(image: Image.Image, shape: Shape, color: Color) -> None:
    """Tint the shape's pixels. Its edge gets the full colour, so that touching masks can be told apart."""
    window = pixel_window(shape, (image.height, image.width))
    inside = rasterise(shape, window).astype(np.uint8)
    if inside.size:
        interior = cv2.erode(np.pad(inside, 1), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))[
            1:-1, 1:-1
        ]
        image.paste(color, window, Image.fromarray(inside * 255 - interior * (255 - MASK_OPACITY)))
