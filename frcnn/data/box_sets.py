"""A split's objects at the size that the network sees them."""

from collections.abc import Sequence

import numpy as np

from frcnn.anchors.reach import BoxSet
from frcnn.config import Config
from frcnn.data.records import Record
from frcnn.data.views import plain_view, view_scale


def training_box_set(records: Sequence[Record], config: Config) -> BoxSet:
    """The objects that training learns, in the order of the records."""
    boxes, sizes, labels = [], [], []
    for record in records:
        view, learnt = plain_view(record, config.input), record.learnt(config.data.difficult == "train")
        boxes.append(record.clipped_boxes()[learnt] * view_scale(view))
        labels.append(record.objects.labels[learnt])
        sizes.append(view.size[::-1])
    images = np.repeat(np.arange(len(records)), [len(own) for own in labels])
    return BoxSet(np.concatenate(boxes), np.array(sizes)[images], np.concatenate(labels), images)
