"""Choosing and preparing a run's images, to check an export and to calibrate int8."""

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
from frcnn.structures.geometry import GeometricTransform
from frcnn.utils.progress import Progress

CHECKED_IMAGES, CALIBRATION_IMAGES = 3, 32


def seeded_sample(records: Sequence[Record], count: int) -> list[Record]:
    """Return up to `count` of the records, drawn with a fixed seed, in their original order."""
    return [records[index] for index in sorted(np.random.default_rng(0).permutation(len(records))[:count])]


def photos_to_check(records: Sequence[Record], config: Config) -> list[np.ndarray]:
    """Return a few images, or one tile of each, with a little noise added.

    In a flat area many boxes have the same score. Without the noise, rounding errors would choose among them.
    """
    rng, photos = np.random.default_rng(0), []
    for record in seeded_sample(records, CHECKED_IMAGES):
        x1, y1, x2, y2 = _fullest_sample(record, config).window
        pixels = record_pixels(record)[y1:y2, x1:x2]
        photos.append(pixels.clip(max=248) + rng.integers(8, size=pixels.shape, dtype=np.uint8))
    return photos


def calibration_batches(records: Sequence[Record], config: Config, progress: Progress) -> Iterator[Batch]:
    """Yield the batches from which int8 takes the range of each activation."""
    samples = [_fullest_sample(record, config) for record in seeded_sample(records, CALIBRATION_IMAGES)]
    for done, spec in enumerate(group_by_canvas(samples, config.input, 1), start=1):
        yield make_batch(spec, False)
        progress("Calibrating", done, len(samples))


def at_size(record: Record, height: int, width: int) -> Record:
    """Return the record with its image and objects stretched to this size. The image is held in memory."""
    stretch = GeometricTransform.crop_and_resize((0, 0, record.width, record.height), (height, width))
    objects = record.objects.transformed(stretch)
    source = Pixels(cv2.resize(record_pixels(record), (width, height), interpolation=cv2.INTER_AREA))
    return replace(record, height=height, width=width, objects=objects, source=source)


def _fullest_sample(record: Record, config: Config) -> TransformedSample:
    """Return the sample of the whole image or, with tiles, of the tile that has the most objects."""
    samples = inference_samples([record], config.input)
    return max(samples, key=lambda sample: centred_in(record.objects.boxes, sample.window).sum())
