"""A run's own images, to check an export on and to calibrate it with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from frcnn.config import Config
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.batch_sampler import group_by_canvas
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.data.sample_records import Pixels
from frcnn.structures.batch import Batch
from frcnn.utils.progress import Progress

CHECKED, CALIBRATING = 3, 32  # images or tiles


def some(records: Sequence[Record], count: int) -> list[Record]:
    """A seeded sample, in their order."""
    return [records[index] for index in sorted(np.random.default_rng(0).permutation(len(records))[:count])]


def photos_to_check(records: Sequence[Record], config: Config) -> list[np.ndarray]:
    """With a little noise: in a flat area many boxes have one score, and rounding alone picks among them."""
    rng, photos = np.random.default_rng(0), []
    for record in some(records, CHECKED):
        x1, y1, x2, y2 = _fullest_sample(record, config).window
        pixels = record_pixels(record)[y1:y2, x1:x2]
        photos.append(pixels.clip(max=248) + rng.integers(8, size=pixels.shape, dtype=np.uint8))
    return photos


def calibration_batches(records: Sequence[Record], config: Config, progress: Progress) -> Iterator[Batch]:
    samples = [_fullest_sample(record, config) for record in some(records, CALIBRATING)]
    for done, spec in enumerate(group_by_canvas(samples, config.input, 1), start=1):
        yield make_batch(spec, False)
        progress("Calibrating", done, len(samples))


def at_size(record: Record, height: int, width: int) -> Record:
    """The image and its objects stretched to a size, in memory."""
    x, y = width / record.width, height / record.height
    objects = record.objects.replace(
        boxes=record.objects.boxes * [x, y, x, y], areas=record.objects.areas * x * y
    )
    source = Pixels(cv2.resize(record_pixels(record), (width, height), interpolation=cv2.INTER_AREA))
    return replace(record, height=height, width=width, objects=objects, source=source)


def _fullest_sample(record: Record, config: Config) -> TransformedSample:
    """The whole image, or its tile with the most objects."""
    samples = inference_samples([record], config.input)
    return max(samples, key=lambda sample: centred_in(record.objects.boxes, sample.window).sum())
