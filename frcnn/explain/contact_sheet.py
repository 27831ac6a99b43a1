"""Drawing many labelled images in one picture, so that a user can check the boxes at a glance."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from frcnn.data.discovery.folder import name
from frcnn.data.images.reduced import read_preview
from frcnn.data.records import Dataset, Record
from frcnn.predict.drawing import draw_objects, spread
from frcnn.predict.fonts import legible

SHEET = "contact_sheet.jpg"
CELL, CAPTION, COLUMNS, PER_SPLIT = 400, 18, 4, 12


def contact_sheet(dataset: Dataset) -> Image.Image | None:
    """Return a grid of training and validation images with their boxes, or None if there are no images."""
    cells = [
        (use, record)
        for use in ("train", "val")
        if use in dataset.splits
        for record in _choose([record for record in dataset.splits[use].records if record.path])
    ]
    if not cells:
        return None
    pictures = [_draw(record, dataset.classes) for _, record in cells]
    height = max(picture.height for picture in pictures) + CAPTION
    sheet = Image.new("RGB", (COLUMNS * CELL, -(-len(cells) // COLUMNS) * height), "white")
    for position, ((use, record), picture) in enumerate(zip(cells, pictures, strict=True)):
        x, y = position % COLUMNS * CELL, position // COLUMNS * height
        sheet.paste(picture, (x, y + CAPTION))
        caption, font = legible(f"{use}: {name(record.path or '')}"[:55], 12, stand_in="…")
        ImageDraw.Draw(sheet).text((x + 2, y + 2), caption, fill="black", font=font)
    return sheet


def _choose(records: Sequence[Record]) -> list[Record]:
    """Choose a few images with an EXIF rotation, whose boxes are most often wrong, and an even sample."""
    rotated = [i for i, record in enumerate(records) if record.orientation != 1][: PER_SPLIT // 3]
    return [records[i] for i in dict.fromkeys(rotated + spread(len(records), PER_SPLIT))][:PER_SPLIT]


def _draw(record: Record, classes: Sequence[str]) -> Image.Image:
    pixels, to_preview = read_preview(record, CELL - 4)
    objects = record.objects[record.objects.usable].clipped((0, 0, record.width, record.height))
    captions = [
        classes[label] + " (crowd)" * bool(crowd) + " (difficult)" * bool(difficult)
        for label, crowd, difficult in zip(objects.labels, objects.crowd, objects.difficult, strict=True)
    ]
    return draw_objects(pixels, objects.transformed(to_preview), captions, CELL - 4)
