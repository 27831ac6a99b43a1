"""A split's objects at the size that the network sees them."""

from collections.abc import Sequence

import numpy as np

from frcnn.anchors.reach import BoxSet
from frcnn.config import Config
from frcnn.data.records import Record
from frcnn.data.tiles import centred_in
from frcnn.data.views import plain_views


def training_box_set(records: Sequence[Record], config: Config) -> BoxSet:
    """The objects that training learns. Its `images` are positions among the records' `plain_views`."""
    boxes, labels, views = [], [], plain_views(records, config.input)
    for view in views:
        whole, own, _ = view.record.training_boxes(config.data.difficult == "train")
        inside = centred_in(whole, view.core)
        boxes.append(view.from_image(whole[inside]).clip(0, view.size[::-1] * 2))
        labels.append(own[inside])
    images = np.repeat(np.arange(len(views)), [len(own) for own in labels])
    sizes = np.array([view.size[::-1] for view in views])
    return BoxSet(np.concatenate(boxes), sizes[images], np.concatenate(labels), images)
