"""Drawing a training batch as the network sees it, after augmentation."""

from collections.abc import Sequence

from PIL import Image

from frcnn.predict.drawing import draw_objects
from frcnn.structures.batch import Batch

MOST_IMAGES, SIDE, GAP = 4, 512, 6


def draw_batch(batch: Batch, classes: Sequence[str]) -> Image.Image:
    """Return one picture that shows the batch's first images side by side, with their objects."""
    drawn = []
    by_image = batch.gt.replace(ignore_boxes=None).map(lambda each: each[:MOST_IMAGES]).unstack()
    for image, (height, width), objects in zip(batch.images, batch.sizes.tolist(), by_image, strict=False):
        pixels = image[:height, :width].byte().cpu().numpy()
        drawn.append(draw_objects(pixels, objects, [classes[label] for label in objects.labels], SIDE))
    sheet = Image.new("RGB", (sum(each.width + GAP for each in drawn), max(each.height for each in drawn)))
    for i, each in enumerate(drawn):
        sheet.paste(each, (sum(before.width + GAP for before in drawn[:i]), 0))
    return sheet
