"""Boxes drawn on images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from frcnn.data.records import Record
from frcnn.data.views import record_pixels
from frcnn.evaluation.results import Result

SHOWN_SCORE = 0.5
CAPTION_ROOM = 16_000  # square pixels for each box; with less, captions would hide the picture


def class_color(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str], long_side: int = 800
) -> Image.Image:
    """The image at `long_side`, whatever its own size, so that lines and text are always readable."""
    scale = long_side / max(pixels.shape[:2])
    image = Image.fromarray(pixels).resize([max(1, round(side * scale)) for side in pixels.shape[1::-1]])
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(13)
    scaled, roomy = (boxes * scale).tolist(), len(boxes) * CAPTION_ROOM <= long_side**2
    for box, label in zip(scaled, labels.tolist(), strict=True):
        canvas.rectangle(box, outline=class_color(label), width=2 if roomy else 1)
    for (x, y, _, _), label, caption in zip(scaled, labels.tolist(), captions, strict=True):
        if roomy:
            text = " ".join(caption.split())[:60]
            corner = (max(0, min(x, image.width - font.getlength(text) - 4)), max(0, y - 16))
            canvas.rectangle(
                [corner, (corner[0] + font.getlength(text) + 4, corner[1] + 16)], class_color(label)
            )
            canvas.text((corner[0] + 2, corner[1]), text, fill="black", font=font)
    return image


def draw_result(record: Record, result: Result, classes: Sequence[str]) -> Image.Image:
    """The confident detections or, while a young model has none, its best three."""
    shown = np.argsort(-result.scores)[: int((result.scores >= SHOWN_SCORE).sum()) or 3]
    captions = [f"{classes[result.labels[i]]} {result.scores[i]:.2f}" for i in shown]
    return draw_boxes(record_pixels(record), result.boxes[shown], result.labels[shown], captions)


def draw_examples(
    records: Sequence[Record], results: Sequence[Result], classes: Sequence[str], count: int
) -> list[Image.Image]:
    return [draw_result(records[i], results[i], classes) for i in spread(len(records), count)]


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly over a list."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def save_pictures(folder: Path, pictures: Sequence[Image.Image]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures, start=1):
        picture.save(folder / f"{number:02}.jpg", quality=90)
