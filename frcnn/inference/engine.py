"""Running a model over images: over the records of a dataset for scoring, and over arrays for `predict`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np

from frcnn.config import Config
from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.read_ahead import may_decode_in_threads, read_ahead
from frcnn.data.loader.batch_sampler import BatchSpec, group_by_canvas
from frcnn.data.loader.batches import loader_workers, make_batch
from frcnn.data.loader.tiles import tiles
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import ImageId, Record
from frcnn.inference.exported import ExportedModel
from frcnn.inference.tile_merging import merge_tiles
from frcnn.models.detector import Detector
from frcnn.structures.batch import Batch
from frcnn.structures.geometry import Size
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.structures.masks import paste
from frcnn.structures.padded import PaddedInstances
from frcnn.structures.shapes import shape_column
from frcnn.utils.progress import Progress, silent
from frcnn.utils.runtime import Runtime

PIXELS_AT_ONCE = 50_000_000  # the most pixels that are decoded in parallel, or that wait for one batch


class Engine(NamedTuple):
    """A PyTorch model, with the settings and the device that it runs with."""

    model: Detector
    config: Config
    runtime: Runtime


class ExportedEngine(NamedTuple):
    """An exported model, with the settings that it runs with."""

    model: ExportedModel
    config: Config
    runtime: Runtime


AnyEngine = Engine | ExportedEngine
Found = tuple[TransformedSample, Instances]  # an image or a tile, with its detections


def detect_records(
    engine: AnyEngine, records: Sequence[Record], progress: Progress = silent
) -> list[Instances]:
    """Return the detections of each record, in the same order."""
    specs = inference_specs(inference_samples(records, engine.config.input), engine.config, engine.runtime)
    found = _detect(engine, _counted(specs, "Detecting", progress), _reader(engine, specs))
    results = results_by_image(found, engine.config)
    return [results[record.id] for record in records]


def detect_images(
    engine: AnyEngine, images: Sequence[np.ndarray], progress: Progress = silent
) -> list[Instances]:
    """Return the detections of each `[H, W, 3]` uint8 RGB image. `progress` counts any tiles."""
    records = [Record(i, None, len(each), each.shape[1], 1, NO_OBJECTS) for i, each in enumerate(images)]
    samples = inference_samples(records, engine.config.input)
    specs = inference_specs(samples, engine.config, engine.runtime)
    counted = _counted(specs, "Tiles", progress if len(samples) > len(images) else silent)
    results = results_by_image(_detect(engine, counted, lambda record: images[int(record.id)]), engine.config)
    return [results[record.id] for record in records]


def detect_image(engine: AnyEngine, pixels: np.ndarray, progress: Progress = silent) -> Instances:
    """Return the detections of one `[H, W, 3]` uint8 RGB image."""
    return detect_images(engine, [pixels], progress)[0]


def _detect(
    engine: AnyEngine, specs: Iterable[BatchSpec], read: Callable[[Record], np.ndarray]
) -> Iterator[Found]:
    if isinstance(engine, ExportedEngine):
        for sample in (sample for spec in specs for sample in spec.samples):
            engine.model.require_size(sample.window, sample.record.path)
            found = engine.model.detect(read(sample.record), sample.window)
            yield sample, with_pasted_masks(found, (sample.record.height, sample.record.width))
        return
    for spec, batch in _batches(engine, specs, read):
        with engine.runtime.inference():
            detections = engine.model.detect(batch.images, batch.sizes)
        yield from to_results(spec, detections)


def batch_size(config: Config, runtime: Runtime) -> int:
    """Return the number of images or tiles that the model gets at once."""
    return config.eval.batch_size or (8 if runtime.device.type == "cuda" else 1)


def decoding_threads(config: Config, runtime: Runtime, most_pixels: int) -> int:
    """Return the number of threads for decoding images of up to `most_pixels` pixels.

    Each thread holds several images in memory, so large images get fewer threads. Tiled images get none,
    because detecting in their tiles takes far longer than decoding them.
    """
    room = 0 if config.input.tile else PIXELS_AT_ONCE // max(1, most_pixels)
    return min(room, loader_workers(config.data, runtime.device))


def inference_specs(
    samples: Sequence[TransformedSample], config: Config, runtime: Runtime
) -> list[BatchSpec]:
    """Return the samples grouped into batches for inference."""
    return group_by_canvas(samples, config.input, batch_size(config, runtime))


def inference_batches(
    engine: Engine, samples: Sequence[TransformedSample], progress: Progress, with_targets: bool = False
) -> Iterator[tuple[BatchSpec, Batch]]:
    """Yield the samples in batches. The model stays in evaluation mode until the iteration ends.

    With `with_targets`, the ground truth has the masks or rotated boxes that the task's losses need.
    """
    specs = inference_specs(samples, engine.config, engine.runtime)
    if with_targets:
        specs = [spec._replace(task=engine.config.task) for spec in specs]
    return _batches(engine, _counted(specs, "Detecting", progress), _reader(engine, specs))


def _batches(
    engine: Engine, specs: Iterable[BatchSpec], read: Callable[[Record], np.ndarray]
) -> Iterator[tuple[BatchSpec, Batch]]:
    (model, config, runtime), was_training = engine, engine.model.training
    if was_training:
        model.eval()
    try:
        for spec in specs:
            batch = make_batch(spec, config.data.difficult == "train", read, runtime.resizes_on)
            yield spec, batch.to(runtime.device)
    finally:
        if was_training:
            model.train()


def _reader(engine: AnyEngine, specs: Sequence[BatchSpec]) -> Callable[[Record], np.ndarray]:
    """Return a function that gives the pixels for the next sample of `specs` each time it is called.

    Images are decoded ahead in threads, and only once for all of their tiles.
    """
    records = [sample.record for spec in specs for sample in spec.samples]
    runs = [list(run) for _, run in groupby(records, key=id)]
    most_pixels = max((each.height * each.width for each in records), default=0)
    threads = decoding_threads(engine.config, engine.runtime, most_pixels) * may_decode_in_threads(records)
    reads = read_ahead(record_pixels, [run[0] for run in runs], threads)
    images = (pixels for run, read in zip(runs, reads, strict=True) for pixels in repeat(read(), len(run)))
    return lambda _: next(images)


def _counted(specs: Sequence[BatchSpec], task: str, progress: Progress) -> Iterator[BatchSpec]:
    """Yield the batches, and report the number of samples that are done after each."""
    done, total = 0, sum(len(spec.samples) for spec in specs)
    for spec in specs:
        yield spec
        done += len(spec.samples)
        progress(task, done, total)


def to_results(spec: BatchSpec, detections: PaddedInstances) -> Iterator[Found]:
    """Yield each sample of a batch with its detections, in the pixels of the whole image."""
    for sample, found in zip(spec.samples, detections.unstack(), strict=True):
        moved = sample.to_image(found.replace(scores=found.scores.astype(np.float64)))
        yield sample, with_pasted_masks(moved, (sample.record.height, sample.record.width))


def with_pasted_masks(found: Instances, image_size: Size) -> Instances:
    """Return the detections with a `Mask` in the image's own pixels in place of each of their `box_masks`."""
    if found.box_masks is None:
        return found
    masks = [paste(each, box, image_size) for each, box in zip(found.box_masks, found.boxes, strict=True)]
    return found.replace(box_masks=None, shapes=shape_column(masks))


def results_by_image(found: Iterable[Found], config: Config) -> dict[ImageId, Instances]:
    """Return the detections of each image by its id, with the detections of its tiles merged."""
    by_image = defaultdict(list)
    for sample, result in found:
        by_image[sample.record.id].append((sample, result))
    return {
        image: merge_tiles([sample for sample, _ in own], [result for _, result in own], config.input)
        for image, own in by_image.items()
    }


def detection_limit(records: Iterable[Record], config: Config) -> int:
    """Return the most detections that any of the images can get. `max_detections` applies to each tile."""
    most_tiles = max(len(tiles(record.height, record.width, config.input)) for record in records)
    return config.detection.max_detections * most_tiles
