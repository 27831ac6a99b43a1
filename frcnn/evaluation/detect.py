"""Running a model over a split."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from frcnn.data.batches import load_batches
from frcnn.data.plans import Plan, inference_plans
from frcnn.data.records import ImageId, Record
from frcnn.data.views import View, view_scale
from frcnn.evaluation.results import Result
from frcnn.models.detector import Detector
from frcnn.progress import Progress, silent
from frcnn.runtime import Runtime
from frcnn.tensors import Batch, Detections


def detect_records(
    model: Detector, records: Sequence[Record], runtime: Runtime, progress: Progress = silent
) -> list[Result]:
    """One result for each record, in the same order."""
    results: dict[ImageId, Result] = {}
    for plan, batch in inference_batches(model, records, runtime, progress):
        with runtime.autocast():
            detections = model.detect(batch.images, batch.sizes)
        results |= {view.record.id: result for view, result in to_results(plan, detections)}
    return [results[record.id] for record in records]


def inference_batches(
    model: Detector, records: Sequence[Record], runtime: Runtime, progress: Progress
) -> Iterator[tuple[Plan, Batch]]:
    """The records' batches. The model is in evaluation mode while they last."""
    config = model.config
    batch_size = config.eval.batch_size or (8 if runtime.device.type == "cuda" else 1)
    plans = inference_plans(records, config.input, batch_size)
    was_training, done = model.training, 0
    model.eval()
    try:
        with closing(load_batches(plans, config.data, runtime.device)) as batches:
            for plan, batch in zip(plans, batches, strict=True):
                yield plan, batch
                done += len(plan.views)
                progress("Detecting", done, len(records))
    finally:
        model.train(was_training)


def to_results(plan: Plan, detections: Detections) -> Iterator[tuple[View, Result]]:
    on_host = (tensor.cpu().numpy() for tensor in detections)
    for view, boxes, scores, labels, valid in zip(plan.views, *on_host, strict=True):
        original = (boxes[valid] / view_scale(view)).clip(0, [view.record.width, view.record.height] * 2)
        yield view, Result(original, scores[valid].astype(np.float64), labels[valid])
