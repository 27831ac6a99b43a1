"""Choosing the samples of each batch. For given data, a training batch depends on the seed and the step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from frcnn.config import Config
from frcnn.config.fields import Task
from frcnn.config.input import Augment, Input
from frcnn.config.schedule import Schedule
from frcnn.data.loader.tiles import tiles
from frcnn.data.loader.transforms import TransformedSample, random_mosaic, random_sample
from frcnn.data.records import Record
from frcnn.structures.geometry import Size

ORDER, SCALE, SAMPLE, MOSAIC, TURNS = range(5)  # separate streams of random numbers


class Draw(NamedTuple):
    """The source images, settings and seeds that determine one training sample."""

    records: Sequence[Record]  # one, or four for a mosaic
    config: Input
    augment: Augment
    factor: float  # the step's choice from `augment.multi_scale`
    seeds: Sequence[int]
    turns: int = 0  # clockwise quarter turns

    def sample(self) -> TransformedSample:
        """Return the sample, with its random crop, flips, colours and rotation chosen."""
        rng, limit = np.random.default_rng(self.seeds), self.augment.rotation
        settings = self.config, self.augment, self.factor, rng
        is_mosaic = len(self.records) > 1
        sample = (
            random_mosaic(self.records, *settings) if is_mosaic else random_sample(self.records[0], *settings)
        )
        return sample._replace(turns=self.turns, degrees=rng.uniform(-limit, limit))


class BatchSpec(NamedTuple):
    """A description of a batch, from which a loader worker makes the tensors."""

    samples: list[TransformedSample]
    canvas: Size  # the height and width that the images are padded to
    draws: Sequence[Draw] = ()  # in training, the draw of each sample
    task: Task = "boxes"  # decides which targets the batch holds besides boxes

    @classmethod
    def of(cls, draws: Sequence[Draw], task: Task = "boxes") -> Self:
        """Return the training batch that has one sample for each draw."""
        samples = [draw.sample() for draw in draws]
        height, width = (max(sample.extent[axis] for sample in samples) for axis in (0, 1))
        return cls(samples, training_canvas((height, width), draws[0].config, draws[0].factor), draws, task)

    def part(self, index: int, parts: int) -> "BatchSpec":
        """Return one of `parts` equal micro-batches. It keeps the whole batch's padded size, the canvas."""
        size = len(self.samples) // parts
        own = slice(index * size, (index + 1) * size)
        return self._replace(samples=self.samples[own], draws=self.draws[own])


def images_per_epoch(records: Sequence[Record], config: Input) -> int:
    """Return the number of samples in one epoch. A tiled image counts once for each of its tiles."""
    return len(_once_per_tile(records, config))


def steps_per_epoch(records: Sequence[Record], config: Config) -> int:
    """Return the number of optimiser steps in one pass over `records`."""
    return -(-images_per_epoch(records, config.input) // config.train.batch_size)


def training_batches(
    records: Sequence[Record], config: Config, steps: Iterable[int], schedule: Schedule | None = None
) -> Iterator[BatchSpec]:
    """Yield the training batch of each step.

    Args:
        records: The training images.
        config: The run's config.
        steps: Step numbers, counted from 0.
        schedule: The run's schedule, which sets the strength of the augmentation. It may be replanned during
            the iteration, for steps that have not been yielded yet. The default is the config's schedule.

    Example:
        >>> first = next(training_batches(records, config, range(10)))
    """
    seed, batch_size = config.seed, config.train.batch_size
    records = _once_per_tile(records, config.input)
    epoch_steps = -(-len(records) // batch_size)
    schedule = schedule or Schedule.of(config.train, config.train.steps or config.train.epochs * epoch_steps)
    excess_height = np.array([record.height - record.width for record in records])

    @lru_cache(maxsize=1)
    def plan_of(epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the epoch's batches and each image's turns. Images are batched by their turned shape."""
        rng, count = np.random.default_rng([seed, TURNS, epoch]), len(records)
        turns = rng.integers(4, size=count) * (rng.random(count) < config.augment.quarter_turns)
        upright = excess_height * (-1) ** turns > 0
        return epoch_batches(upright, batch_size, np.random.default_rng([seed, ORDER, epoch])), turns

    for step in steps:
        epoch, position = divmod(step, epoch_steps)
        factor = float(np.random.default_rng([seed, SCALE, step]).choice(config.augment.multi_scale))
        progress = schedule.position(step) / schedule.first_length
        augment = augment_at(config.augment, progress, schedule.length_at(step) / epoch_steps)
        rng, draws = np.random.default_rng([seed, MOSAIC, step]), []
        batches, turns = plan_of(epoch)
        for slot, index in enumerate(batches[position]):
            others = rng.integers(len(records), size=3) if rng.random() < augment.mosaic else ()
            own = [records[i] for i in (index, *others)]
            draws.append(
                Draw(own, config.input, augment, factor, (seed, SAMPLE, step, slot), int(turns[index]))
            )
        yield BatchSpec.of(draws, config.task)


def augment_at(augment: Augment, progress: float, epochs: float) -> Augment:
    """Return the augmentation to apply at `progress`, from 0 to 1, in a run of `epochs` epochs."""
    strength = min(1, epochs / augment.full_strength_epochs) if augment.full_strength_epochs else 1
    if augment.plain_end and progress >= 1 - augment.plain_end:
        strength = 0
    if strength == 1:
        return augment
    zooms = augment.scale_jitter and tuple(zoom**strength for zoom in augment.scale_jitter)
    weaker = {"mosaic": augment.mosaic * strength, "color_jitter": augment.color_jitter * strength}
    return augment.model_copy(update=weaker | {"scale_jitter": zooms})


def epoch_batches(upright: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the image indices of one epoch, as `[steps, batch_size]`. Every image appears.

    Wide and upright images go into separate batches, which saves padding. One batch may hold both kinds, and
    one batch is filled up with repeated images.
    """
    order = rng.permutation(len(upright))
    order = order[np.argsort(upright[order], kind="stable")]
    missing = -len(order) % batch_size
    filled = np.concatenate([order, np.resize(order[-batch_size:], missing)])
    return rng.permutation(filled.reshape(-1, batch_size))


def group_by_canvas(samples: Sequence[TransformedSample], config: Input, batch_size: int) -> list[BatchSpec]:
    """Return inference batches of images with equal padded sizes, so that batching changes no result."""
    by_canvas = defaultdict(list)
    for sample in samples:
        by_canvas[_padded(sample.size, config)].append(sample)
    return [
        BatchSpec(alike[first : first + batch_size], canvas)
        for canvas, alike in by_canvas.items()
        for first in range(0, len(alike), batch_size)
    ]


def _once_per_tile(records: Sequence[Record], config: Input) -> list[Record]:
    """Return `records` with each image repeated as many times as it has tiles."""
    return [record for record in records for _ in tiles(record.height, record.width, config)]


def training_canvas(size: Size, config: Input, factor: float) -> Size:
    """Return the padded size of a training batch whose images fit into `size`.

    Each side is rounded up to a multiple of a sixth of the short side. This leaves few different sizes, and
    adds no padding at the aspect ratios 1:1, 4:3, 3:2 and 5:3.
    """
    unit = config.usual_side * factor / 6
    height, width = (max(side, int(unit * math.ceil((side - 1) / unit))) for side in size)
    return _padded((height, width), config)


def _padded(size: Size, config: Input) -> Size:
    height, width = (-(-side // config.pad_multiple) * config.pad_multiple for side in size)
    return height, width
