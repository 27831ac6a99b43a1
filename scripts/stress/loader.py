"""Measure how many images per second one CPU core loads, for training with mosaic and for inference.

python -m scripts.stress.loader CONFIG_OR_DATASET [key=value ...]
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import torch

from frcnn.config import load_config
from frcnn.data.dataset import load_for_training
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.batch_sampler import group_by_canvas, training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.transforms import inference_samples

IMAGES = 200


def report(name: str, work: Callable[[Any], object], items: Sequence[Any], images: int) -> None:
    start = time.process_time()
    for item in items:
        work(item)
    print(f"{name}: {images / (time.process_time() - start):.1f} images per second")


cv2.setNumThreads(0)
torch.set_num_threads(1)
config = load_config(sys.argv[1], [*sys.argv[2:], "augment.full_strength_epochs=0", "augment.plain_end=0"])
records = load_for_training(config).splits["train"].records
specs = list(training_batches(records, config, range(IMAGES // config.train.batch_size)))
report("training", lambda spec: make_batch(spec, False), specs, len(specs) * config.train.batch_size)
records = records[:IMAGES]
report("inference, decoded for a GPU to resize", record_pixels, records, len(records))
specs = group_by_canvas(inference_samples(records, config.input), config.input, 1)
report("inference, decoded and resized", lambda spec: make_batch(spec, False), specs, len(records))
