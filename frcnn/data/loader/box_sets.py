"""Collecting a split's boxes at the network's input size, for fitting and auditing anchors."""

from collections.abc import Sequence

import numpy as np

from frcnn.anchors.recall import BoxSet
from frcnn.config import Config
from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import inference_samples
from frcnn.data.records import Record


def training_box_set(records: Sequence[Record], config: Config) -> BoxSet:
    """Return the training boxes at the input size. `BoxSet.images` indexes `inference_samples(records)`."""
    boxes, labels, samples = [], [], inference_samples(records, config.input)
    for sample in samples:
        whole = sample.record.training_objects(config.data.difficult == "train")
        inside = whole[centred_in(whole.boxes, sample.core)]
        boxes.append(sample.crop.move_boxes(inside.boxes).clip(0, sample.size[::-1] * 2))
        labels.append(inside.labels)
    images = np.repeat(np.arange(len(samples)), [len(own) for own in labels])
    sizes = np.array([sample.size[::-1] for sample in samples])
    return BoxSet(np.concatenate(boxes), sizes[images], np.concatenate(labels), images)
