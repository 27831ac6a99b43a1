"""Detecting in a long row of loose images: read ahead, in batches, with each failure kept to its image."""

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

ImageSource = tuple[str, Callable[[], np.ndarray]]  # an image's name for messages, and what gives its pixels


class Seen(NamedTuple):
    pixels: np.ndarray
    result: Instances


def threads_for(engine: AnyEngine, files: Sequence[Path]) -> int:
    return decoding_threads(engine.config, engine.runtime, max(map(stated_pixels, files), default=0))


def detect_files(
    engine: AnyEngine, files: Sequence[Path], threads: int, progress: Progress
) -> Iterator[Seen | UserError]:
    reads = read_ahead(lambda file: as_pixels(file, engine.config.input), files, threads)
    return detect_stream(engine, zip(map(str, files), reads, strict=True), progress)


def detect_stream(
    engine: AnyEngine, sources: Iterable[ImageSource], progress: Progress = silent
) -> Iterator[Seen | UserError]:
    """One outcome for each source, in order."""
    size = 1 if engine.config.input.tile else batch_size(engine.config, engine.runtime)
    group: list[tuple[str, np.ndarray | UserError]] = []
    for name, read in sources:
        group.append((name, _read(name, read)))
        pixels = sum(each.size // 3 for _, each in group if isinstance(each, np.ndarray))
        if len(group) == size or pixels > PIXELS_AT_ONCE:
            yield from _detect(engine, group, progress)
            group = []
    yield from _detect(engine, group, progress) if group else ()


def naming(name: str, error: UserError) -> UserError:
    return error if name in str(error) else UserError(f"{name}: {error}")


def _read(name: str, read: Callable[[], np.ndarray]) -> np.ndarray | UserError:
    try:
        with within_memory(name):
            return read()
    except UserError as error:
        return error


def _detect(
    engine: AnyEngine, group: Sequence[tuple[str, np.ndarray | UserError]], progress: Progress
) -> list[Seen | UserError]:
    """A group that fails is tried again image by image."""
    images = [pixels for _, pixels in group if isinstance(pixels, np.ndarray)]
    try:
        with within_memory(group[0][0]):
            results = iter(detect_images(engine, images, progress))
        return [each if isinstance(each, UserError) else Seen(each, next(results)) for _, each in group]
    except UserError as error:
        if len(group) == 1:
            return [naming(group[0][0], error)]
    return [outcome for one in group for outcome in _detect(engine, [one], progress)]
