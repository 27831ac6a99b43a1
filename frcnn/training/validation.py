"""Scoring the model during training, with the images divided among the ranks."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from frcnn.config import with_settings
from frcnn.data.records import Record
from frcnn.evaluation.metrics import score
from frcnn.evaluation.overlap import Pairs, task_pairs
from frcnn.evaluation.thresholds import best_threshold, class_thresholds
from frcnn.evaluation.voc import outcomes
from frcnn.explain.funnel import Followed, collect_funnel, follow_objects
from frcnn.inference.engine import Engine, detection_limit
from frcnn.predict.drawing import draw_examples
from frcnn.training.callbacks.events import Event
from frcnn.training.job import Job
from frcnn.training.limited_scoring import detect_in_time
from frcnn.utils.atomic import write_atomically
from frcnn.utils.memory import is_out_of_memory, release_memory
from frcnn.utils.progress import Progress, silent
from frcnn.weights.migrations import read_record


class Validated(NamedTuple):
    """One validation image's detections and funnel, and the pairs of detection and object that overlap."""

    followed: Followed
    pairs: Pairs


def validate_images(
    engine: Engine, records: Sequence[Record], progress: Progress = silent
) -> list[Validated]:
    """Do the part of a validation whose work grows with the number of images."""
    followed = _follow_within_memory(engine, records, progress)
    return [
        Validated(each, task_pairs(each.result, record))
        for each, record in zip(followed, records, strict=True)
    ]


def validate_on_all_ranks(job: Job, progress: Progress) -> tuple[list[Record], list[Validated]]:
    """Return the images that there was time to validate, and their results. Each rank does a share."""
    trainer, group, budget = job.trainer, job.trainer.group, job.budget
    engine = Engine(trainer.saved_model, trainer.config, trainer.runtime.in_fp32())

    def in_shares(records: Sequence[Record], progress: Progress) -> list[Validated]:
        shards = group.from_each(
            partial(validate_images, engine, records[group.rank :: group.size], progress)
        )
        return [shards[index % group.size][index // group.size] for index in range(len(records))]

    group.share_buffers(trainer.saved_model)
    split, count = job.dataset.splits["val"], budget.scored_images if budget else None
    with torch.compiler.set_stance("force_eager"):  # validation's many shapes are not worth compiling
        records, validated = detect_in_time(in_shares, split.records, trainer.config, progress, count, group)
    if budget and count is None:  # Later validations must use the same images, also after resuming.
        budget.scored_images = len(records)
        entry = {"scored_images": len(records)}
        group.on_rank_zero(lambda: write_atomically(job.run.record, json.dumps(read_record(job.run) | entry)))
    return records, validated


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


def validation_event(
    job: Job, records: list[Record], validated: Sequence[Validated]
) -> tuple[Event, dict[str, Any]]:
    """Return the event for `on_validation`, and the best thresholds as `WeightsInfo` fields."""
    trainer, classes, whole = job.trainer, job.dataset.classes, job.dataset.splits["val"]
    followed, pairs = [each.followed for each in validated], [each.pairs for each in validated]
    split, results = whole._replace(records=records), [each.result for each in followed]
    metrics = score(split, results, classes, detection_limit(whole.records, trainer.config), pairs)
    if len(records) < len(whole.records):
        metrics["images_in_split"] = len(whole.records)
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
        metrics,
        funnel=collect_funnel(split.records, followed).remaining(),
        threshold=best._asdict() if best else {},
        pictures=draw_examples(split.records, results, classes, trainer.config.eval.pictures),
    )
    return event, thresholds
