"""Drawing a training batch as the network sees it, after augmentation."""

from collections.abc import Sequence

from PIL import Image

from frcnn.predict.drawing import draw_boxes
from frcnn.structures.batch import Batch

MOST_IMAGES, SIDE, GAP = 4, 512, 6


def draw_batch(batch: Batch, classes: Sequence[str]) -> Image.Image:
    """Return one picture that shows the batch's first images side by side, with their boxes."""
    drawn = []
    for i, (height, width) in enumerate(batch.sizes[:MOST_IMAGES].tolist()):
        boxes, labels = (
            column[i][batch.gt.valid[i]].cpu().numpy() for column in (batch.gt.boxes, batch.gt.labels)
        )
        pixels = batch.images[i, :height, :width].byte().cpu().numpy()
        drawn.append(draw_boxes(pixels, boxes, labels, [classes[label] for label in labels], SIDE))
    sheet = Image.new("RGB", (sum(each.width + GAP for each in drawn), max(each.height for each in drawn)))
    for i, each in enumerate(drawn):
        sheet.paste(each, (sum(before.width + GAP for before in drawn[:i]), 0))
    return sheet
