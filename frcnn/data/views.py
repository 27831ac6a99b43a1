"""How one image is shown to the network: its size, crop, flips and colours.

A view is decided from the record alone, so a batch's shape is known before any image is decoded.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from frcnn.config.schema import Augment, Input
from frcnn.data.images import read_image
from frcnn.data.problems import BadFile
from frcnn.data.records import Record, TrainingBoxes
from frcnn.errors import UserError

Size = tuple[int, int]  # height, width
MIN_VISIBLE = 0.3  # an object that a crop leaves less of becomes an ignored region


class View(NamedTuple):
    record: Record
    resized: Size  # of the whole image
    size: Size  # of the window that is cut from it
    corner: tuple[int, int] = (0, 0)  # the window's top and left
    flip: bool = False
    vertical_flip: bool = False
    colors: tuple[float, ...] | None = None  # brightness, contrast and saturation
    seed: int = 0


def input_size(height: int, width: int, config: Input, factor: float = 1.0) -> Size:
    long_side = config.long_side or round(config.short_side * 5 / 3)
    scale = factor * min(config.short_side / min(height, width), long_side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def plain_view(record: Record, config: Input) -> View:
    size = input_size(record.height, record.width, config)
    return View(record, size, size)


def random_view(
    record: Record, config: Input, augment: Augment, factor: float, rng: np.random.Generator
) -> View:
    window = input_size(record.height, record.width, config, factor)
    zoom = rng.uniform(*augment.scale_jitter) if augment.scale_jitter else 1.0
    resized = input_size(record.height, record.width, config, factor * zoom)
    size = min(window[0], resized[0]), min(window[1], resized[1])
    top, left = (int(rng.integers(whole - part + 1)) for whole, part in zip(resized, size, strict=True))
    jitter = augment.color_jitter
    return View(
        record,
        resized,
        size,
        corner=(top, left),
        flip=bool(rng.random() < augment.flip),
        vertical_flip=bool(rng.random() < augment.vertical_flip),
        colors=tuple(rng.uniform(1 - jitter, 1 + jitter, 3).tolist()) if jitter else None,
        seed=int(rng.integers(1 << 32)),
    )


def record_pixels(record: Record) -> np.ndarray:
    """The record's image, `[H, W, 3]` uint8 RGB."""
    if record.path is None:
        raise UserError(f"The image of '{record.id}' is missing. Put it under data.root.")
    try:
        pixels = read_image(record.path, record.orientation)
    except BadFile as error:
        raise UserError(f"{record.path}: {error}") from error
    if pixels.shape[:2] != (record.height, record.width):
        raise UserError(f"{record.path} is no longer {record.width}×{record.height}. Restore the file.")
    return pixels


def view_pixels(view: View) -> Tensor:
    """`[h, w, 3]` uint8."""
    image = torch.from_numpy(record_pixels(view.record)).permute(2, 0, 1)
    image = transforms.resize(image, list(view.resized), antialias=True)
    image = transforms.crop(image, *view.corner, *view.size)
    if view.flip:
        image = transforms.horizontal_flip(image)
    if view.vertical_flip:
        image = transforms.vertical_flip(image)
    if view.colors:
        brightness, contrast, saturation = view.colors
        image = transforms.adjust_brightness(image, brightness)
        image = transforms.adjust_saturation(transforms.adjust_contrast(image, contrast), saturation)
    return image.permute(1, 2, 0)


def view_boxes(view: View, with_difficult: bool) -> TrainingBoxes:
    boxes, labels, ignore_boxes = view.record.training_boxes(with_difficult)
    boxes, visible = _move(boxes, view)
    ignore_boxes, _ = _move(ignore_boxes, view)
    kept = visible >= MIN_VISIBLE
    return TrainingBoxes(
        boxes[kept], labels[kept], np.concatenate([ignore_boxes, boxes[~kept & (visible > 0)]])
    )


def view_scale(view: View) -> np.ndarray:
    """The factors from the record's `x1, y1, x2, y2` to the resized image's."""
    return np.array([view.resized[1] / view.record.width, view.resized[0] / view.record.height] * 2)


def _move(boxes: np.ndarray, view: View) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in the view, and the share of each that is left."""
    (height, width), (top, left) = view.size, view.corner
    whole = boxes * view_scale(view) - [left, top, left, top]
    cut = whole.clip(0, [width, height] * 2)
    visible = (cut[:, 2:] - cut[:, :2]).prod(1) / np.maximum((whole[:, 2:] - whole[:, :2]).prod(1), 1e-12)
    if view.flip:
        cut[:, [0, 2]] = width - cut[:, [2, 0]]
    if view.vertical_flip:
        cut[:, [1, 3]] = height - cut[:, [3, 1]]
    return cut.astype(np.float32), visible
