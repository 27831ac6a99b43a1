"""Which views make up each batch. A training plan is a function of the seed and the step alone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from frcnn.config import Config
from frcnn.config.schema import Input
from frcnn.data.records import Record
from frcnn.data.views import Size, View, plain_view, random_view

ORDER, SCALE, VIEW = range(3)  # separate streams of random numbers


class Plan(NamedTuple):
    views: list[View]
    canvas: Size  # the padded size

    def part(self, index: int, parts: int) -> "Plan":
        """One of equal parts. It keeps the whole batch's canvas, so its features are the same."""
        size = len(self.views) // parts
        return Plan(self.views[index * size : (index + 1) * size], self.canvas)


def steps_per_epoch(images: int, batch_size: int) -> int:
    return -(-images // batch_size)


def training_plans(records: Sequence[Record], config: Config, steps: range) -> Iterator[Plan]:
    seed, batch_size = config.seed, config.train.batch_size
    upright = np.array([record.height > record.width for record in records])
    batches = None
    for step in steps:
        epoch, position = divmod(step, steps_per_epoch(len(records), batch_size))
        if batches is None or position == 0:
            batches = epoch_batches(upright, batch_size, np.random.default_rng([seed, ORDER, epoch]))
        factor = float(np.random.default_rng([seed, SCALE, step]).choice(config.augment.multi_scale))
        views = [
            random_view(
                records[index],
                config.input,
                config.augment,
                factor,
                np.random.default_rng([seed, VIEW, step, slot]),
            )
            for slot, index in enumerate(batches[position])
        ]
        yield Plan(views, _training_canvas(views, config.input, factor))


def epoch_batches(upright: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """`[steps, batch_size]` image indices. Wide and upright images are batched apart, to save padding.

    Every image appears. One batch may be mixed, and the last is filled up with repeats.
    """
    order = rng.permutation(len(upright))
    order = order[np.argsort(upright[order], kind="stable")]
    missing = -len(order) % batch_size
    filled = np.concatenate([order, np.resize(order[-batch_size:], missing)])
    return rng.permutation(filled.reshape(-1, batch_size))


def inference_plans(records: Sequence[Record], config: Input, batch_size: int) -> list[Plan]:
    """Only images with the same padded size share a batch, so none is changed by its neighbours."""
    by_canvas = defaultdict(list)
    for record in records:
        view = plain_view(record, config)
        by_canvas[_padded(view.size, config)].append(view)
    return [
        Plan(views[first : first + batch_size], canvas)
        for canvas, views in by_canvas.items()
        for first in range(0, len(views), batch_size)
    ]


def _training_canvas(views: Sequence[View], config: Input, factor: float) -> Size:
    """Each side is a whole number of sixths of the short side, which fits 1:1, 4:3, 3:2 and 5:3 exactly.

    That leaves few shapes for kernels to be chosen or compiled for.
    """
    unit = config.short_side * factor / 6
    sides = (max(view.size[axis] for view in views) for axis in (0, 1))
    height, width = (max(side, int(unit * math.ceil((side - 1) / unit))) for side in sides)
    return _padded((height, width), config)


def _padded(size: Size, config: Input) -> Size:
    height, width = (-(-side // config.pad_multiple) * config.pad_multiple for side in size)
    return height, width
