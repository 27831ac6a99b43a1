"""Running a model over images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from frcnn.config import Config
from frcnn.data.batches import load_batches
from frcnn.data.plans import Plan, inference_plans
from frcnn.data.records import ImageId, Record
from frcnn.data.tiles import tiles
from frcnn.data.views import View, plain_views
from frcnn.evaluation.results import Result
from frcnn.evaluation.seams import merge_tiles
from frcnn.models.detector import Detector
from frcnn.progress import Progress, silent
from frcnn.runtime import Runtime
from frcnn.tensors import Batch, Detections


def detect_records(
    model: Detector, records: Sequence[Record], runtime: Runtime, progress: Progress = silent
) -> list[Result]:
    """One result for each record, in the same order."""
    batches = inference_batches(model, plain_views(records, model.config.input), runtime, progress)
    results = detect_batches(model, batches, runtime)
    return [results[record.id] for record in records]


def detect_batches(
    model: Detector, batches: Iterable[tuple[Plan, Batch]], runtime: Runtime
) -> dict[ImageId, Result]:
    found: list[tuple[View, Result]] = []
    for plan, batch in batches:
        with runtime.autocast():
            found += to_results(plan, model.detect(batch.images, batch.sizes))
    return results_by_image(found, model.config)


def plan_inference(views: Sequence[View], config: Config, runtime: Runtime) -> list[Plan]:
    batch_size = config.eval.batch_size or (8 if runtime.device.type == "cuda" else 1)
    return inference_plans(views, config.input, batch_size)


def inference_batches(
    model: Detector, views: Sequence[View], runtime: Runtime, progress: Progress
) -> Iterator[tuple[Plan, Batch]]:
    """The views' batches. The model is in evaluation mode while they last."""
    config, was_training, done = model.config, model.training, 0
    plans = plan_inference(views, config, runtime)
    most_workers = 1 if config.input.tile else 3  # each would decode a tiled image, and holds float batches
    model.eval()
    try:
        with closing(load_batches(plans, config.data, runtime.device, most_workers)) as batches:
            for plan, batch in zip(plans, batches, strict=True):
                yield plan, batch
                done += len(plan.views)
                progress("Detecting", done, len(views))
    finally:
        model.train(was_training)


def to_results(plan: Plan, detections: Detections) -> Iterator[tuple[View, Result]]:
    on_host = (tensor.cpu().numpy() for tensor in detections)
    for view, boxes, scores, labels, valid in zip(plan.views, *on_host, strict=True):
        yield view, Result(view.to_image(boxes[valid]), scores[valid].astype(np.float64), labels[valid])


def results_by_image(found: Iterable[tuple[View, Result]], config: Config) -> dict[ImageId, Result]:
    by_image = defaultdict(list)
    for view, result in found:
        by_image[view.record.id].append((view, result))
    return {
        image: merge_tiles([view for view, _ in own], [result for _, result in own], config.input)
        for image, own in by_image.items()
    }


def detection_limit(records: Iterable[Record], config: Config) -> int:
    """The most detections that one of the images can get. The limit holds for each tile."""
    most_tiles = max(len(tiles(record.height, record.width, config.input)) for record in records)
    return config.detection.max_detections * most_tiles
