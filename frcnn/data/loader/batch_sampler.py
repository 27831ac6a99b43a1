"""Which samples make up each batch. A training batch is a function of the seed and the step alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from frcnn.config import Config
from frcnn.config.input import Augment, Input
from frcnn.config.schedule import Schedule
from frcnn.data.loader.tiles import tiles
from frcnn.data.loader.transforms import Size, TransformedSample, random_mosaic, random_sample
from frcnn.data.records import Record

ORDER, SCALE, SAMPLE, MOSAIC = range(4)  # separate streams of random numbers


class Draw(NamedTuple):
    """All that one training image follows from."""

    records: Sequence[Record]  # one, or four for a mosaic
    config: Input
    augment: Augment
    factor: float
    seeds: Sequence[int]

    def sample(self) -> TransformedSample:
        settings = self.config, self.augment, self.factor, np.random.default_rng(self.seeds)
        if len(self.records) > 1:
            return random_mosaic(self.records, *settings)
        return random_sample(self.records[0], *settings)


class BatchSpec(NamedTuple):
    samples: list[TransformedSample]
    canvas: Size  # the padded size
    draws: Sequence[Draw] = ()  # of a training batch's samples

    @classmethod
    def of(cls, draws: Sequence[Draw]) -> Self:
        samples = [draw.sample() for draw in draws]
        return cls(samples, _training_canvas(samples, draws[0].config, draws[0].factor), draws)

    def part(self, index: int, parts: int) -> "BatchSpec":
        """One of equal micro-batches. It keeps the whole batch's canvas, so its features are the same."""
        size = len(self.samples) // parts
        own = slice(index * size, (index + 1) * size)
        return BatchSpec(self.samples[own], self.canvas, self.draws[own])


def images_per_epoch(records: Sequence[Record], config: Input) -> int:
    """Or tiles."""
    return len(_once_per_tile(records, config))


def steps_per_epoch(records: Sequence[Record], config: Config) -> int:
    return -(-images_per_epoch(records, config.input) // config.train.batch_size)


def training_batches(
    records: Sequence[Record], config: Config, steps: Iterable[int], schedule: Schedule | None = None
) -> Iterator[BatchSpec]:
    """`steps` are consecutive. A `schedule` may be replanned meanwhile, for steps that are not yet drawn."""
    seed, batch_size = config.seed, config.train.batch_size
    records = _once_per_tile(records, config.input)
    epoch_steps = -(-len(records) // batch_size)
    schedule = schedule or Schedule.of(config.train, config.train.steps or config.train.epochs * epoch_steps)
    upright = np.array([record.height > record.width for record in records])
    batches = None
    for step in steps:
        epoch, position = divmod(step, epoch_steps)
        if batches is None or position == 0:
            batches = epoch_batches(upright, batch_size, np.random.default_rng([seed, ORDER, epoch]))
        factor = float(np.random.default_rng([seed, SCALE, step]).choice(config.augment.multi_scale))
        progress = schedule.position(step) / schedule.first_length
        augment = augment_at(config.augment, progress, schedule.length_at(step) / epoch_steps)
        rng, draws = np.random.default_rng([seed, MOSAIC, step]), []
        for slot, index in enumerate(batches[position]):
            others = rng.integers(len(records), size=3) if rng.random() < augment.mosaic else ()
            own = [records[i] for i in (index, *others)]
            draws.append(Draw(own, config.input, augment, factor, (seed, SAMPLE, step, slot)))
        yield BatchSpec.of(draws)


def augment_at(augment: Augment, progress: float, epochs: float) -> Augment:
    """What is applied at `progress`, from 0 to 1, through a run of so many epochs."""
    strength = min(1, epochs / augment.full_strength_epochs) if augment.full_strength_epochs else 1
    if augment.plain_end and progress >= 1 - augment.plain_end:
        strength = 0
    if strength == 1:
        return augment
    zooms = augment.scale_jitter and tuple(zoom**strength for zoom in augment.scale_jitter)
    weaker = {"mosaic": augment.mosaic * strength, "color_jitter": augment.color_jitter * strength}
    return augment.model_copy(update=weaker | {"scale_jitter": zooms})


def epoch_batches(upright: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """`[steps, batch_size]` image indices. Wide and upright images are batched apart, to save padding.

    Every image appears. One batch may be mixed, and the last is filled up with repeats.
    """
    order = rng.permutation(len(upright))
    order = order[np.argsort(upright[order], kind="stable")]
    missing = -len(order) % batch_size
    filled = np.concatenate([order, np.resize(order[-batch_size:], missing)])
    return rng.permutation(filled.reshape(-1, batch_size))


def group_by_canvas(samples: Sequence[TransformedSample], config: Input, batch_size: int) -> list[BatchSpec]:
    """Only images with the same padded size share a batch, so none is changed by its neighbours."""
    by_canvas = defaultdict(list)
    for sample in samples:
        by_canvas[_padded(sample.size, config)].append(sample)
    return [
        BatchSpec(alike[first : first + batch_size], canvas)
        for canvas, alike in by_canvas.items()
        for first in range(0, len(alike), batch_size)
    ]


def _once_per_tile(records: Sequence[Record], config: Input) -> list[Record]:
    """An epoch crops a tiled image as many times as it has tiles."""
    return [record for record in records for _ in tiles(record.height, record.width, config)]


def _training_canvas(samples: Sequence[TransformedSample], config: Input, factor: float) -> Size:
    """Each side is a whole number of sixths of the short side, which fits 1:1, 4:3, 3:2 and 5:3 exactly.

    That leaves few shapes for kernels to be chosen or compiled for.
    """
    unit = config.usual_side * factor / 6
    sides = (max(sample.extent[axis] for sample in samples) for axis in (0, 1))
    height, width = (max(side, int(unit * math.ceil((side - 1) / unit))) for side in sides)
    return _padded((height, width), config)


def _padded(size: Size, config: Input) -> Size:
    height, width = (-(-side // config.pad_multiple) * config.pad_multiple for side in size)
    return height, width
