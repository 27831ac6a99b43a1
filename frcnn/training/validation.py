"""Scoring the model during training, with the images divided among the ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from frcnn.config import with_settings
from frcnn.data.records import Record
from frcnn.evaluation.metrics import score
from frcnn.evaluation.overlap import task_pairs
from frcnn.evaluation.thresholds import best_threshold, class_thresholds
from frcnn.evaluation.voc import outcomes
from frcnn.explain.funnel import Followed, collect_funnel, follow_objects
from frcnn.inference.engine import Engine, detection_limit
from frcnn.predict.drawing import draw_examples
from frcnn.training.callbacks.events import Event
from frcnn.training.job import Job
from frcnn.utils.memory import is_out_of_memory, release_memory
from frcnn.utils.progress import Progress


def detect_on_all_ranks(job: Job, progress: Progress) -> list[Followed]:
    """Detect objects in the validation images. Each rank does a share, and gets all results in order."""
    trainer, group, records = job.trainer, job.trainer.group, job.dataset.splits["val"].records
    group.share_buffers(trainer.saved_model)
    with torch.compiler.set_stance("force_eager"):  # validation's many shapes are not worth compiling
        engine = Engine(trainer.saved_model, trainer.config, trainer.runtime.in_fp32())
        shards = group.from_each(
            partial(_follow_within_memory, engine, records[group.rank :: group.size], progress)
        )
    return [shards[index % group.size][index // group.size] for index in range(len(records))]


def _follow_within_memory(engine: Engine, records: Sequence[Record], progress: Progress) -> list[Followed]:
    """Run the images in batches or, if a batch runs out of memory, one by one. The results are the same."""
    try:
        return follow_objects(engine, records, progress)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    release_memory(engine.runtime.device)
    config = with_settings(engine.config, {"eval.batch_size": 1})
    return follow_objects(engine._replace(config=config), records, progress)


def validation_event(job: Job, followed: list[Followed]) -> tuple[Event, dict[str, Any]]:
    """Return the event for `on_validation`, and the best thresholds as `WeightsInfo` fields."""
    trainer, classes, split = job.trainer, job.dataset.classes, job.dataset.splits["val"]
    results = [image.result for image in followed]
    pairs = list(map(task_pairs, results, split.records))
    judged = outcomes(split.records, results, len(classes), pairs)
    best, thresholds = best_threshold(judged), {}
    if best:
        thresholds = {
            "threshold": best.score,
            "class_thresholds": [each.score for each in class_thresholds(judged)],
        }
    event = Event(
        trainer.steps_done,
        trainer.total_steps,
        job.run.path,
        score(split, results, classes, detection_limit(split.records, trainer.config), pairs),
        funnel=collect_funnel(split.records, followed).remaining(),
        threshold=best._asdict() if best else {},
        pictures=draw_examples(split.records, results, classes, trainer.config.eval.pictures),
    )
    return event, thresholds
