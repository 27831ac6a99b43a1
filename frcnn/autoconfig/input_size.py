"""Listing the input sizes or tiles that suit a dataset. docs/automatic.md gives the rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from frcnn.autoconfig.choices import Choice, is_stated
from frcnn.config import Config
from frcnn.config.input import Input
from frcnn.data.loader.transforms import input_size
from frcnn.data.records import Record
from frcnn.structures.instances import Instances

SMALL_QUANTILE = 0.25  # "the small objects" are measured at this quantile of all objects' shorter sides
# An object's shorter side in the network's pixels. VISIBLE is four cells of the finest pyramid level.
TOO_SMALL, VISIBLE, AMPLE = 10, 16, 32
MIN_SIDE, MAX_SIDE, SIDE_STEP = 256, 1024, 32  # backbones are pretrained at about MIN_SIDE
MAX_ENLARGEMENT = 2
MIN_TILE = 320
MIN_SHRINKAGE = 1.5  # an image is cut into tiles only if it would otherwise shrink by at least this factor
MAX_SAMPLED_IMAGES = 2000


class DataSizes(NamedTuple):
    """The sizes of I sampled training images and of their N objects, in the images' original pixels."""

    images: np.ndarray  # [I, 2] height and width
    objects: np.ndarray  # [N, 2] shorter and longer side
    image_index: np.ndarray  # [N] the image that each object is in
    weights: np.ndarray  # [N] summing to 1. Rare classes weigh more, because AP counts every class equally.

    @classmethod
    def of(cls, records: Sequence[Record], config: Config) -> Self:
        """Measure an evenly spaced sample of the images that have objects to train on."""
        difficult = config.data.difficult == "train"
        records = [record for record in records if record.learnt(difficult).any()]
        records = records[:: math.ceil(len(records) / MAX_SAMPLED_IMAGES)]
        by_image = [record.training_objects(difficult) for record in records]
        objects = Instances.concatenate(by_image)
        boxes, labels = objects.boxes, objects.labels
        weights = np.bincount(labels)[labels] ** -0.5
        return cls(
            np.array([(record.height, record.width) for record in records]),
            np.sort(boxes[:, 2:] - boxes[:, :2], axis=1).clip(min=1e-3),
            np.repeat(np.arange(len(by_image)), [len(each.labels) for each in by_image]),
            weights / weights.sum(),
        )

    def at_input(self, config: Input) -> tuple[np.ndarray, float]:
        """Return each object's shorter side after resizing, and the mean area of a resized image or tile."""
        windows = self.images.clip(max=config.tile) if config.tile else self.images
        areas = np.prod([input_size(height, width, config) for height, width in windows.tolist()], axis=1)
        scales = np.sqrt(areas / windows.prod(axis=1))
        return self.objects[:, 0] * scales[self.image_index], float(areas.mean())

    def small_side(self, sides: np.ndarray) -> float:
        """Return the side of the small objects: the weighted lower quartile of `sides`, which is `[N]`."""
        order = sides.argsort()
        return float(sides[order][np.searchsorted(self.weights[order].cumsum(), SMALL_QUANTILE)])


def input_options(config: Config, sizes: DataSizes) -> list[Choice]:
    """Return the input sizes worth considering, smallest first.

    The list is empty if the user set the size, or if the size is inherited through `train.init_from`.
    """
    fixed = is_stated(config, "input.short_side", "input.tile_zoom") or config.input.tile
    if fixed or config.train.init_from:
        return []
    tile = None if is_stated(config, "input.tile", "input.long_side") else _tile_side(config.input, sizes)
    return _tile_options(config.input, sizes, tile) if tile else _whole_image_options(config.input, sizes)


def input_with(config: Input, option: Choice) -> Input:
    """Return the `input` section with the values of one of `input_options`."""
    return config.model_copy(update={k.removeprefix("input."): value for k, value in option.settings.items()})


def _tile_side(usual: Input, sizes: DataSizes) -> int | None:
    """Return the side of a tile, or None if whole images are better.

    Tiles help when resizing a large image makes its objects too small, and nearly all objects fit in a tile.
    """
    resized, _ = sizes.at_input(usual)
    shrinks = np.median(sizes.objects[:, 0] / resized) >= MIN_SHRINKAGE
    longest = float(np.quantile(sizes.objects[:, 1], 0.98))
    tile = max(MIN_TILE, min(MAX_SIDE, _rounded_up(longest / usual.tile_overlap)))
    divides = MIN_SHRINKAGE * tile <= np.median(sizes.images.max(axis=1))
    return tile if shrinks and sizes.small_side(resized) < TOO_SMALL and longest <= tile and divides else None


def _tile_options(usual: Input, sizes: DataSizes, tile: int) -> list[Choice]:
    height, width = np.median(sizes.images, axis=0)
    reason = f"Shrinking a whole image of {width:.0f}×{height:.0f} would make its objects too small to find."
    sides = _candidate_sides(tile, sizes.small_side(sizes.objects[:, 0]), usual.short_side)
    return [Choice({"input.tile": tile, "input.tile_zoom": side / tile}, reason) for side in sides]


def _whole_image_options(usual: Input, sizes: DataSizes) -> list[Choice]:
    shorter, longer = np.sort(sizes.images, axis=1).T
    original, aspect = int(np.median(shorter)), float(np.median(longer / shorter))
    small = sizes.small_side(sizes.objects[:, 0] * original / shorter[sizes.image_index])
    # The default limit on the longer side would shrink a very long image. Limit its area instead.
    is_long = aspect > 5 / 3 and usual.long_side is None
    limit = usual.long_side or int(MAX_SIDE * min(1, math.sqrt(5 / 3 / aspect)))
    sides = {max(SIDE_STEP, min(side, limit)) for side in _candidate_sides(original, small, usual.short_side)}
    return [
        Choice(
            {"input.short_side": side}
            | ({"input.long_side": round(side * min(aspect, 16))} if is_long else {}),
            f"This size suits the objects. The original images have a shorter side of about {original} px.",
        )
        for side in sorted(sides)
    ]


def _candidate_sides(original: int, small: float, usual: int) -> list[int]:
    """Return the values of `input.short_side` to consider, smallest first.

    `original` is the images' shorter side, and `small` is the side of their small objects. An image is
    enlarged only until those objects are `VISIBLE` pixels across. A value exceeds `usual` only as far as is
    needed to make them `AMPLE` pixels across.
    """
    if small < VISIBLE:
        largest = _rounded_up(original * min(VISIBLE / small, MAX_ENLARGEMENT))
    else:
        largest = min(original, max(usual, _rounded_up(original * AMPLE / small)))
    largest = min(largest, MAX_SIDE)
    return sorted({*range(MIN_SIDE, largest, SIDE_STEP), min(original, largest), largest})


def _rounded_up(side: float) -> int:
    return SIDE_STEP * math.ceil(side / SIDE_STEP)
