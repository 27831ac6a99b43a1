"""A whole training: from a config to a run folder."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import torch

from frcnn.atomic import write_atomically
from frcnn.config import Config, dump_config
from frcnn.data.batches import load_batches
from frcnn.data.dataset import load_for_training
from frcnn.data.download import archives_for, fetch_missing
from frcnn.data.plans import steps_per_epoch, training_plans
from frcnn.data.problems import summarise
from frcnn.data.records import Dataset
from frcnn.errors import UserError
from frcnn.evaluation.fates import follow_objects
from frcnn.evaluation.metrics import Metrics, score
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.timm_models import check_backbone_name
from frcnn.models.weights import WeightsInfo, save_weights
from frcnn.progress import Progress, silent
from frcnn.reports.drawing import draw_examples
from frcnn.reports.tables import metrics_table
from frcnn.runtime import choose_runtime
from frcnn.training.adapt import with_anchors_for, with_limits_for
from frcnn.training.learner import Learner
from frcnn.training.monitor import Monitor
from frcnn.training.run_folder import RunFolder, require_free

log = logging.getLogger(__name__)


def train(
    config: Config, out: Path | None = None, name: str = "run", progress: Progress = silent
) -> RunFolder:
    """Train, score the final weights, and return the run. Bad input is refused before a folder is made."""
    require_free(out)
    runtime = choose_runtime(config)
    check_backbone_name(config.model.backbone)
    fetch_missing(archives_for(config.data), progress)
    dataset = load_for_training(config, progress)
    config, notes = _fit_to_data(config, dataset)

    torch.manual_seed(config.seed)
    model = FasterRCNN(config, len(dataset.classes))
    epoch_steps = steps_per_epoch(len(dataset.splits["train"].records), config.train.batch_size)
    learner = Learner(model, runtime, config.train.steps or config.train.epochs * epoch_steps)

    run = RunFolder.create(out, name)
    write_atomically(run.config, dump_config(config))
    if dataset.held_out:
        write_atomically(
            run.holdout, json.dumps([str(record.id) for record in dataset.splits["val"].records])
        )
    monitor = Monitor(run.path, learner.total_steps, config.train.batch_size, progress)
    with _logging_to(run.log), closing(monitor):
        for note in notes:
            log.info("%s", note)
        log.info("Training %d steps on %s, into %s", learner.total_steps, runtime, run.path)
        _run_steps(learner, dataset, run, monitor, epoch_steps)
        metrics = _validate(learner, dataset, monitor)
        write_atomically(run.metrics, json.dumps(metrics, indent=2))
        log.info("%s", metrics_table(metrics))
    return run


def _fit_to_data(config: Config, dataset: Dataset) -> tuple[Config, list[str]]:
    """The config as the run records it, and what the user should know of the data."""
    train_split, val_split = dataset.splits["train"], dataset.splits["val"]
    notes = [
        f"{dataset.format.upper()} data with {len(dataset.classes)} classes: "
        f"{len(train_split.records)} images to train on ({train_split.name}) "
        f"and {len(val_split.records)} to validate on ({val_split.name})."
    ]
    if dataset.held_out:
        notes.append("There is no validation split, so those were held out by seed. holdout.json lists them.")
    if dataset.problems:
        notes.append(f"In the data (tools/check.py lists all):\n{summarise(dataset.problems, examples=3)}")
    config, limits = with_limits_for(config, train_split.records + val_split.records)
    config, anchors = with_anchors_for(config, train_split.records)
    return config.with_absolute_root(), [note for note in (*notes, limits, anchors) if note]


def _run_steps(
    learner: Learner, dataset: Dataset, run: RunFolder, monitor: Monitor, epoch_steps: int
) -> None:
    config, total, split = learner.model.config, learner.total_steps, dataset.splits["train"]
    parts = config.train.accumulate
    plans = training_plans(split.records, config, range(total))
    batches = load_batches(
        (plan.part(index, parts) for plan in plans for index in range(parts)),
        config.data,
        learner.runtime.device,
    )
    validate_every = epoch_steps * (
        math.ceil(total / epoch_steps / 4) if config.eval.every is None else config.eval.every
    )
    for step in range(1, total + 1):
        reading = learner.step(islice(batches, parts))
        validate = validate_every > 0 and step % validate_every == 0 and step < total
        save = step % epoch_steps == 0 or step == total
        values = monitor.record(
            step, reading, learner.rate, step == 1 or step % config.train.log_every == 0 or save
        )
        if not math.isfinite(values.get("loss/total", 0)):
            raise UserError(f"The loss is no longer finite at step {step}. Lower train.lr.")
        if save:
            info = WeightsInfo(config, dataset.classes, split.category_ids, step, total)
            save_weights(run.weights, learner.product, info)
            if validate:
                _validate(learner, dataset, monitor)
            monitor.restart_clock()


def _validate(learner: Learner, dataset: Dataset, monitor: Monitor) -> Metrics:
    config, split = learner.model.config, dataset.splits["val"]
    results, fates = follow_objects(learner.product, split.records, learner.runtime, monitor.progress)
    metrics = score(split, results, dataset.classes, config.detection.max_detections)
    pictures = draw_examples(split.records, results, dataset.classes, config.eval.pictures)
    monitor.validation(learner.steps_done, metrics, fates.funnel(), pictures)
    return metrics


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logger, handler = (
        logging.getLogger("frcnn"),
        logging.FileHandler(path, encoding="utf-8", errors="replace"),
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()
