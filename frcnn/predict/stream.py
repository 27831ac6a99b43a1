"""Detecting objects in a long sequence of images, in batches. One bad image does not stop the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.images.decoding import stated_pixels
from frcnn.data.images.pictures import as_pixels
from frcnn.data.images.read_ahead import read_ahead
from frcnn.inference.engine import PIXELS_AT_ONCE, AnyEngine, batch_size, decoding_threads, detect_images
from frcnn.inference.memory import within_memory
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent


class ImageSource(NamedTuple):
    name: str  # for messages
    read: Callable[[], np.ndarray]  # returns [H, W, 3] uint8 RGB


class DetectedImage(NamedTuple):
    pixels: np.ndarray
    detections: Instances


Outcome = DetectedImage | UserError  # an error's message names its image


def threads_for(engine: AnyEngine, files: Sequence[Path]) -> int:
    """Return how many threads may decode or draw these image files at the same time."""
    return decoding_threads(engine.config, engine.runtime, max(map(stated_pixels, files), default=0))


def detect_files(
    engine: AnyEngine, files: Sequence[Path], threads: int, progress: Progress
) -> Iterator[Outcome]:
    """Yield one outcome for each image file, in order. The next files are decoded in `threads` threads."""
    reads = read_ahead(lambda file: as_pixels(file, engine.config.input), files, threads)
    return detect_stream(engine, map(ImageSource, map(str, files), reads), progress)


def detect_stream(
    engine: AnyEngine, sources: Iterable[ImageSource], progress: Progress = silent, batched: bool = True
) -> Iterator[Outcome]:
    """Yield one outcome for each source, in order. `progress` counts the tiles of a tiled image."""
    size = 1 if engine.config.input.tile or not batched else batch_size(engine.config, engine.runtime)
    batch: list[tuple[str, np.ndarray | UserError]] = []
    for source in sources:
        batch.append((source.name, _read(source)))
        pixels = sum(image.size // 3 for _, image in batch if isinstance(image, np.ndarray))
        if len(batch) == size or pixels > PIXELS_AT_ONCE:
            yield from _detect_batch(engine, batch, progress)
            batch = []
    if batch:
        yield from _detect_batch(engine, batch, progress)


def _read(source: ImageSource) -> np.ndarray | UserError:
    try:
        with within_memory(source.name):
            return source.read()
    except UserError as error:
        return error


def _detect_batch(
    engine: AnyEngine, batch: Sequence[tuple[str, np.ndarray | UserError]], progress: Progress
) -> list[Outcome]:
    """Return the outcome for each named image. A batch that fails is tried again one image at a time."""
    name, images = batch[0][0], [image for _, image in batch if isinstance(image, np.ndarray)]
    try:
        with within_memory(name):
            try:
                results = iter(detect_images(engine, images, progress))
            except UserError as error:  # the engine has only the pixels, and cannot name the image
                raise UserError(f"{name}: {error}") from error
    except UserError as error:
        if len(batch) == 1:
            return [error]
    else:
        return [
            each if isinstance(each, UserError) else DetectedImage(each, next(results)) for _, each in batch
        ]
    # This is outside the `except` block, whose traceback would keep the failed batch's memory in use.
    return [outcome for one in batch for outcome in _detect_batch(engine, [one], progress)]
