"""Choosing a few fixed shapes for the training batches on a GPU.

`torch.compile` and cuDNN's kernel search both work on one shape at a time. The loader's batches have hundreds
of shapes, so the trainer pads each batch to one of a few. The images and objects in a batch do not change.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch.nn.functional as F

from frcnn.config import Config
from frcnn.config.schedule import Schedule
from frcnn.data.loader.batch_sampler import BatchSpec, training_batches
from frcnn.data.loader.targets import sample_objects
from frcnn.data.records import Record
from frcnn.structures.batch import Batch

SAMPLED_STEPS = 200  # the shapes are chosen for this many batches, spread over the run
# The next two figures are estimates, which have not been measured on a GPU.
SLOWDOWN = 1.5  # the time of an uncompiled step divided by that of a compiled step of the same shape
OBJECT_COST = 0.001  # the share of a step's time that matching one more object to the anchors takes
MIN_SAVING = 0.01  # another shape is added only if it saves this share of the run's time


class BatchShape(NamedTuple):
    """The padded sizes of a batch, apart from its number of images."""

    height: int
    width: int
    objects: int
    ignored_regions: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Return the shape that `batch` has now."""
        _, height, width, _ = batch.images.shape
        return cls(height, width, batch.gt.boxes.shape[1], batch.gt.ignore_boxes.shape[1])

    @classmethod
    def of_spec(cls, spec: BatchSpec, with_difficult: bool) -> Self:
        """Return the shape that the loader will give to a batch, without decoding its images."""
        images = [sample_objects(sample.for_task(spec.task), with_difficult) for sample in spec.samples]
        return cls(*spec.canvas, max(1, *map(len, images)), max(len(each.ignore_boxes) for each in images))

    def holds(self, other: "BatchShape") -> bool:
        """Return whether a batch of the shape `other` can be padded to this shape."""
        return all(own >= size for own, size in zip(self, other, strict=True))

    def pad(self, batch: Batch) -> Batch:
        """Return `batch` padded to this shape. A size that is already larger stays as it is."""
        _, height, width, _ = batch.images.shape
        padding = (0, 0, 0, max(0, self.width - width), 0, max(0, self.height - height))
        images = F.pad(batch.images, padding) if any(padding) else batch.images
        return batch._replace(images=images, gt=batch.gt.padded_to(self.objects, self.ignored_regions))


def plan_shapes(
    records: Sequence[Record], config: Config, schedule: Schedule, limit: int
) -> list[BatchShape]:
    """Return at most `limit` shapes for the batches of a run.

    The result depends only on the arguments, and on the schedule's first plan, so a resumed run gets the same
    shapes.
    """
    length = schedule.first_length
    steps = np.unique(np.linspace(0, length - 1, SAMPLED_STEPS).astype(int)).tolist()
    specs = training_batches(records, config, steps, Schedule([(0, length)]))
    with_difficult = config.data.difficult == "train"
    return choose_shapes([BatchShape.of_spec(spec, with_difficult) for spec in specs], limit)


def choose_shapes(batches: Sequence[BatchShape], limit: int) -> list[BatchShape]:
    """Return at most `limit` shapes that make the estimated time of `batches` short, the most used first.

    The search adds the shape that saves the most time. After each addition, it tries to replace every chosen
    shape by a better one.
    """
    sizes = np.array(batches)
    counts = (np.unique([_power_of_two(count) for count in column]) for column in sizes.T[2:].tolist())
    candidates = np.array(list(itertools.product(*map(np.unique, sizes.T[:2]), *counts)))
    unpadded = SLOWDOWN * _cost(sizes)
    # [candidate, batch]: the time of the batch if that candidate is the only fixed shape.
    times = np.where((candidates[:, None] >= sizes).all(2), _cost(candidates)[:, None], np.inf)

    def times_with(chosen: list[int]) -> np.ndarray:
        return np.vstack([unpadded, times[chosen]]).min(0)

    def best_addition(chosen: list[int]) -> int:
        return int(np.minimum(times, times_with(chosen)).sum(1).argmin())

    chosen: list[int] = []
    while len(chosen) < limit:
        more = [*chosen, best_addition(chosen)]
        for _ in range(2 * len(more)):
            more = [*more[1:], best_addition(more[1:])]
        if times_with(more).sum() > (1 - MIN_SAVING) * times_with(chosen).sum():
            break
        chosen = more
    shapes = [BatchShape(*row) for row in candidates[chosen].tolist()]
    used = [padded_shape(batch, shapes) for batch in batches]
    return sorted(shapes, key=used.count, reverse=True)


def padded_shape(own: BatchShape, shapes: Sequence[BatchShape]) -> BatchShape:
    """Return the cheapest of `shapes` that holds `own`, or `own` if none does without too much padding."""
    limit = SLOWDOWN * _cost(own)
    return min((each for each in shapes if each.holds(own) and _cost(each) <= limit), key=_cost, default=own)


def _cost(shapes: BatchShape | np.ndarray) -> np.ndarray:
    """Return the estimated time of a compiled step for each shape, in arbitrary units."""
    height, width, objects, ignored_regions = np.asarray(shapes, float).T
    return height * width * (1 + OBJECT_COST * (objects + ignored_regions))


def _power_of_two(count: int) -> int:
    """Return `count` rounded up to a power of two. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()
