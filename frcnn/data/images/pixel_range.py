"""Choosing one black level and one white level for all the 16-bit and float images of a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frcnn.config.input import Input
from frcnn.data.images.decoding import read_values
from frcnn.data.images.pixels import PixelRange, full_scale
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Dataset, Record

IMAGES_SAMPLED = 64
BOXES_SAMPLED = 32  # in each sampled image
SIDE_SAMPLED = 256  # pixels along each side of an image or a box
FLAT = 4  # an object cannot be seen if it is within this many grey levels of its background
FLAT_CHOICES = (
    "These images have a different range of values from the rest. Convert all images to one scale, or set "
    "input.pixel_range=[LOW,HIGH], or input.pixel_range=per_image."
)


class _Levels(NamedTuple):
    path: str
    is_integer: bool
    scene: np.ndarray  # [2] the image's lowest and highest values, without outliers
    objects: np.ndarray  # [N, 2] the lowest and highest values of each object and its background


def with_pixel_range(dataset: Dataset, config: Input) -> Dataset:
    """Return the dataset with `input.pixel_range` set on every record.

    If the config has no range, one is fitted to the training images and added to the dataset's settings.
    """
    pixel_range = config.fixed_range
    if config.pixel_range is None and "train" in dataset.splits:
        problems = list(dataset.problems)
        if pixel_range := _fit(dataset.splits["train"].records, problems):
            settings = {**dataset.settings, "input.pixel_range": pixel_range}
            dataset = dataset._replace(settings=settings)
        dataset = dataset._replace(problems=problems)
    if pixel_range is None:
        return dataset
    splits = {
        use: split._replace(records=[replace(record, pixel_range=pixel_range) for record in split.records])
        for use, split in dataset.splits.items()
    }
    return dataset._replace(splits=splits)


def _fit(records: Sequence[Record], problems: list[Problem]) -> PixelRange | None:
    """Return a range for the images of more than 8 bits, and add to `problems` the images that it flattens.

    The range covers the objects and their background. It also covers the rest of the scene, as long as the
    objects keep at least half of the grey levels.
    """
    deep = [record for record in records if record.bit_depth > 8]
    labelled = [record for record in deep if record.objects.usable.any()] or deep
    images = []
    for record in labelled[:: _stride(len(labelled), IMAGES_SAMPLED)]:
        try:
            images.append(_levels(record))
        except BadFile as error:
            problems.append(error.at(str(record.path)))
    scenes = _finite_rows([image.scene[None] for image in images])
    objects = _finite_rows([image.objects for image in images])
    if not len(scenes):
        return None
    low, high = np.median(scenes, axis=0).tolist()
    if len(objects):
        least = float(np.quantile(objects[:, 0], 0.02, method="nearest"))
        most = float(np.quantile(objects[:, 1], 0.98, method="nearest"))
        room = (most - least) / 2 or np.inf
        low, high = min(max(low, least - room), least), max(min(high, most + room), most)
    if low == high:
        return None
    white = full_scale(high, all(image.is_integer for image in images))
    if low >= 0 and white / 2 <= high - low and high <= white:  # an ordinary picture keeps its colours
        low, high = 0.0, float(white)

    spans = {image.path: _finite_rows([image.objects]) for image in images}
    flat = [
        path
        for path, span in spans.items()
        if len(span) and np.ptp(span) > 0 and np.ptp(span.clip(low, high)) * 255 < FLAT * (high - low)
    ]
    cause = f"its objects have no contrast between {low:g} and {high:g}, the dataset's black and white"
    problems += [Problem(path, cause, FLAT_CHOICES, fatal=4 * len(flat) > len(images)) for path in flat]
    return low, high


def _levels(record: Record) -> _Levels:
    raw = record.source.values() if record.source else read_values(str(record.path), record.orientation)
    values = np.atleast_3d(raw)[..., :3]
    boxes = record.clipped_boxes()[record.objects.usable]
    objects = []
    for x1, y1, x2, y2 in boxes[:: _stride(len(boxes), BOXES_SAMPLED)].round().astype(int).tolist():
        dx, dy = (x2 - x1) // 2 + 2, (y2 - y1) // 2 + 2
        ground = _quantiles(values[max(0, y1 - dy) : y2 + dy, max(0, x1 - dx) : x2 + dx], [0.5])
        levels = np.concatenate([_quantiles(values[y1:y2, x1:x2], [0.05, 0.95]), ground])
        objects.append([levels.min(), levels.max()])
    scene = _quantiles(values, [0.001, 0.999])
    return _Levels(
        record.path or f"sample {record.id}",
        values.dtype.kind in "ui",
        scene,
        np.array(objects).reshape(-1, 2),
    )


def _quantiles(values: np.ndarray, shares: list[float]) -> np.ndarray:
    """Return quantiles of a sample of the finite values, or NaN if no value is finite."""
    rows, columns = (_stride(side, SIDE_SAMPLED) for side in values.shape[:2])
    sample = values[::rows, ::columns].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    return np.quantile(sample, shares, method="nearest") if sample.size else np.full(len(shares), np.nan)


def _finite_rows(tables: list[np.ndarray]) -> np.ndarray:
    rows = np.concatenate([np.zeros((0, 2)), *tables])
    return rows[np.isfinite(rows).all(axis=1)]


def _stride(count: int, most: int) -> int:
    return max(1, -(-count // most))
