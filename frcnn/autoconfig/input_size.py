"""The input sizes, or tiles, that suit a dataset's images and objects. docs/automatic.md gives the rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.autoconfig.choices import Choice, is_stated
from frcnn.config import Config
from frcnn.config.input import Input
from frcnn.data.loader.transforms import input_size
from frcnn.data.records import Record
from frcnn.structures.instances import Instances

SMALL = 0.25  # the quantile that stands for the small objects
LOST, VISIBLE, AMPLE = 10, 16, 32  # an object's shorter side in pixels. VISIBLE is four of the finest cells.
MIN_SIDE, MAX_SIDE, SIDE_STEP = 256, 1024, 32  # backbones are pretrained at about MIN_SIDE
MAX_ENLARGEMENT = 2
MIN_TILE, TILES_FROM = 320, 1.5  # an image is tiled only if it would otherwise shrink by this factor
SAMPLED = 2000  # images


class Sizes(NamedTuple):
    """Of a sample of the training images, and of their N objects, in the images' own pixels."""

    images: np.ndarray  # [I, 2] height and width
    objects: np.ndarray  # [N, 2] shorter and longer side
    owners: np.ndarray  # [N] each object's image
    weights: np.ndarray  # [N] which sum to 1. Rare classes weigh more, since AP counts every class alike.

    @classmethod
    def of(cls, records: Sequence[Record], config: Config) -> "Sizes":
        difficult = config.data.difficult == "train"
        records = [record for record in records if record.learnt(difficult).any()]
        records = records[:: math.ceil(len(records) / SAMPLED)]
        found = [record.training_objects(difficult) for record in records]
        objects = Instances.concatenate(found)
        boxes, labels = objects.boxes, objects.labels
        weights = np.bincount(labels)[labels] ** -0.5
        return cls(
            np.array([(record.height, record.width) for record in records]),
            np.sort(boxes[:, 2:] - boxes[:, :2], axis=1).clip(min=1e-3),
            np.repeat(np.arange(len(found)), [len(each.labels) for each in found]),
            weights / weights.sum(),
        )

    def shown(self, config: Input) -> tuple[np.ndarray, float]:
        """Each object's shorter side as the network sees it, and the mean pixels of an image or tile."""
        windows = self.images.clip(max=config.tile) if config.tile else self.images
        pixels = np.prod([input_size(height, width, config) for height, width in windows.tolist()], axis=1)
        return self.objects[:, 0] * np.sqrt(pixels / windows.prod(axis=1))[self.owners], float(pixels.mean())

    def small(self, sides: np.ndarray) -> float:
        order = sides.argsort()
        return float(sides[order][np.searchsorted(self.weights[order].cumsum(), SMALL)])


def input_options(config: Config, sizes: Sizes) -> list[Choice]:
    """From the smallest that may do to the largest that helps. Empty where the size is not ours to choose."""
    fixed = is_stated(config, "input.short_side", "input.tile_zoom") or config.input.tile
    if fixed or config.train.init_from:
        return []
    tile = None if is_stated(config, "input.tile", "input.long_side") else _tile(config.input, sizes)
    return _tile_options(config.input, sizes, tile) if tile else _whole_options(config.input, sizes)


def _tile(usual: Input, sizes: Sizes) -> int | None:
    """Tiles are for objects that are lost when a large image shrinks, if nearly all objects fit into one."""
    shown, _ = sizes.shown(usual)
    shrinks = np.median(sizes.objects[:, 0] / shown) >= TILES_FROM
    longest = float(np.quantile(sizes.objects[:, 1], 0.98))
    tile = max(MIN_TILE, min(MAX_SIDE, _rounded_up(longest / usual.tile_overlap)))
    divides = TILES_FROM * tile <= np.median(sizes.images.max(axis=1))
    return tile if shrinks and sizes.small(shown) < LOST and longest <= tile and divides else None


def _tile_options(usual: Input, sizes: Sizes, tile: int) -> list[Choice]:
    small, (height, width) = sizes.small(sizes.objects[:, 0]), np.median(sizes.images, axis=0)
    lost = sizes.small(sizes.shown(usual)[0])
    return [
        Choice(
            {"input.tile": tile, "input.tile_zoom": side / tile},
            f"In a whole image of {width:.0f}×{height:.0f}, the small objects would shrink to {lost:.0f} px "
            f"across. In tiles they are {small * side / tile:.0f} px.",
        )
        for side in _sides(tile, small, usual.short_side)
    ]


def _whole_options(usual: Input, sizes: Sizes) -> list[Choice]:
    shorter, longer = np.sort(sizes.images, axis=1).T
    own, aspect = int(np.median(shorter)), float(np.median(longer / shorter))
    small = sizes.small(sizes.objects[:, 0] * own / shorter[sizes.owners])
    # A long image may have as many pixels as a usual one, and is not shrunk to fit the usual shape.
    oblong = aspect > 5 / 3 and usual.long_side is None
    most = usual.long_side or int(MAX_SIDE * min(1, math.sqrt(5 / 3 / aspect)))
    sides = {max(SIDE_STEP, min(side, most)) for side in _sides(own, small, usual.short_side)}
    return [
        Choice(
            {"input.short_side": side}
            | ({"input.long_side": round(side * min(aspect, 16))} if oblong else {}),
            f"The images' own is {own}, and the small objects will be {small * side / own:.0f} px across.",
        )
        for side in sorted(sides)
    ]


def _sides(own: int, small: float, usual: int) -> list[int]:
    """Enlarge only until small objects are visible, and pass the usual size only until they are ample."""
    if small < VISIBLE:
        largest = _rounded_up(own * min(VISIBLE / small, MAX_ENLARGEMENT))
    else:
        largest = min(own, max(usual, _rounded_up(own * AMPLE / small)))
    largest = min(largest, MAX_SIDE)
    return sorted({*range(MIN_SIDE, largest, SIDE_STEP), min(own, largest), largest})


def _rounded_up(side: float) -> int:
    return SIDE_STEP * math.ceil(side / SIDE_STEP)
