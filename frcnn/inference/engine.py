"""Running a model over images: a dataset's for validation, and loose ones for predict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from frcnn.config import Config
from frcnn.data.batch_sampler import BatchSpec, group_by_canvas
from frcnn.data.batches import load_batches, make_batch
from frcnn.data.records import NO_OBJECTS, ImageId, Record
from frcnn.data.tiles import tiles
from frcnn.data.transforms import TransformedSample, inference_samples
from frcnn.evaluation.results import Result
from frcnn.inference.tile_merging import merge_tiles
from frcnn.models.detector import Detector
from frcnn.progress import Progress, silent
from frcnn.runtime import Runtime
from frcnn.tensors import Batch, Detections


class Engine(NamedTuple):
    """A model with the settings and the device that it runs with. Validation and predict share it."""

    model: Detector
    config: Config
    runtime: Runtime


def detect_records(engine: Engine, records: Sequence[Record], progress: Progress = silent) -> list[Result]:
    """One result for each record, in the same order."""
    batches = inference_batches(engine, inference_samples(records, engine.config.input), progress)
    results = _detect(engine, batches)
    return [results[record.id] for record in records]


def detect_image(engine: Engine, pixels: np.ndarray, progress: Progress = silent) -> Result:
    """`pixels` is `[H, W, 3]` uint8 RGB. The progress is through its tiles."""
    (_, config, runtime), (height, width, _) = engine, pixels.shape
    samples = inference_samples([Record(0, None, height, width, 1, NO_OBJECTS)], config.input)
    specs = inference_specs(samples, config, runtime)

    def batches() -> Iterator[tuple[BatchSpec, Batch]]:
        for done, spec in enumerate(specs, start=1):
            yield spec, make_batch(spec, False, lambda _: pixels).to(runtime.device)
            if len(specs) > 1:
                progress("Tiles", done, len(specs))

    return _detect(engine, batches())[0]


def _detect(engine: Engine, batches: Iterable[tuple[BatchSpec, Batch]]) -> dict[ImageId, Result]:
    found: list[tuple[TransformedSample, Result]] = []
    for spec, batch in batches:
        with engine.runtime.autocast():
            found += to_results(spec, engine.model.detect(batch.images, batch.sizes))
    return results_by_image(found, engine.config)


def inference_specs(
    samples: Sequence[TransformedSample], config: Config, runtime: Runtime
) -> list[BatchSpec]:
    batch_size = config.eval.batch_size or (8 if runtime.device.type == "cuda" else 1)
    return group_by_canvas(samples, config.input, batch_size)


def inference_batches(
    engine: Engine, samples: Sequence[TransformedSample], progress: Progress
) -> Iterator[tuple[BatchSpec, Batch]]:
    """The samples' batches. The model is in evaluation mode while they last."""
    (_, config, runtime), was_training, done = engine, engine.model.training, 0
    specs = inference_specs(samples, config, runtime)
    most_workers = 1 if config.input.tile else 3  # each would decode a tiled image, and holds float batches
    engine.model.eval()
    try:
        with closing(load_batches(specs, config.data, runtime.device, most_workers)) as batches:
            for spec, batch in zip(specs, batches, strict=True):
                yield spec, batch
                done += len(spec.samples)
                progress("Detecting", done, len(samples))
    finally:
        engine.model.train(was_training)


def to_results(spec: BatchSpec, detections: Detections) -> Iterator[tuple[TransformedSample, Result]]:
    on_host = (tensor.cpu().numpy() for tensor in detections)
    for sample, boxes, scores, labels, valid in zip(spec.samples, *on_host, strict=True):
        yield sample, Result(sample.to_image(boxes[valid]), scores[valid].astype(np.float64), labels[valid])


def results_by_image(
    found: Iterable[tuple[TransformedSample, Result]], config: Config
) -> dict[ImageId, Result]:
    by_image = defaultdict(list)
    for sample, result in found:
        by_image[sample.record.id].append((sample, result))
    return {
        image: merge_tiles([sample for sample, _ in own], [result for _, result in own], config.input)
        for image, own in by_image.items()
    }


def detection_limit(records: Iterable[Record], config: Config) -> int:
    """The most detections that one of the images can get. The limit holds for each tile."""
    most_tiles = max(len(tiles(record.height, record.width, config.input)) for record in records)
    return config.detection.max_detections * most_tiles
