"""A whole training: from a config to a run folder."""

import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import torch

from frcnn.analysis.funnel import Followed, collect_funnel, follow_objects
from frcnn.atomic import write_atomically
from frcnn.config import Config
from frcnn.data.batch_sampler import training_batches
from frcnn.data.batches import load_batches
from frcnn.evaluation.metrics import score
from frcnn.inference.engine import Engine, detection_limit
from frcnn.progress import Progress, silent
from frcnn.reports.drawing import draw_examples
from frcnn.reports.tables import metrics_table
from frcnn.run_folder import RunFolder
from frcnn.runtime import choose_runtime
from frcnn.training.checkpoints import save_checkpoint
from frcnn.training.distributed import join_process_group
from frcnn.training.faults import Interrupted, SkipWatch, StopRequest, deferred_signals, resumable
from frcnn.training.monitor import Monitor
from frcnn.training.preparation import Job, Request, prepare
from frcnn.weights.file import WeightsInfo, save_weights

log = logging.getLogger(__name__)


def train(
    config: Config,
    out: Path | None = None,
    name: str = "run",
    progress: Progress = silent,
    resume: bool = False,
    callbacks: Sequence[object] = (),
) -> RunFolder:
    """Train, score the final weights, and return the run. With `resume`, go on with the run if it exists."""
    runtime = choose_runtime(config)
    with join_process_group(runtime.device) as group, ExitStack() as stack:
        job = prepare(Request(config, out, name, resume), runtime, group, progress, stack)
        trainer, run = job.trainer, job.run
        if trainer.steps_done == trainer.total_steps and group.on_rank_zero(run.metrics.exists):
            log.info("%s has finished already. Its scores are in %s.", run.path, run.metrics.name)
            return run

        with resumable(run.path, group.size > 1), deferred_signals() as stop:
            processes = f", in {group.size} processes" * (group.size > 1)
            log.info("Training %d steps on %s%s, into %s", trainer.total_steps, runtime, processes, run.path)
            with closing(Monitor(run.path if group.is_rank_zero else None, trainer, progress)) as monitor:
                _run_steps(job, monitor, stop)
                group.on_rank_zero(lambda: _save_weights(job))
                _validate(job, monitor, stop)
    return run


def _run_steps(job: Job, monitor: Monitor, stop: StopRequest) -> None:
    trainer, group, config = job.trainer, job.trainer.group, job.trainer.config
    records, total, parts = job.dataset.splits["train"].records, trainer.total_steps, config.train.accumulate
    specs = training_batches(records, config, range(trainer.steps_done, total))
    own = (spec.part(group.rank * parts + i, group.size * parts) for spec in specs for i in range(parts))
    watch, saved_at = SkipWatch(records, config, trainer.runtime.precision), time.monotonic()

    with closing(load_batches(own, config.data, trainer.runtime.device)) as batches:
        for step in range(trainer.steps_done + 1, total + 1):
            reading = trainer.step(islice(batches, parts))

            overdue = time.monotonic() - saved_at >= 60 * config.train.checkpoint_minutes
            stop_signal, any_overdue = group.highest([stop.signal, overdue])
            validate = _validation_due(job, step)
            save = bool(stop_signal or any_overdue or validate or _checkpoint_due(job, step))

            for skipped in monitor.record(reading, read_now=save):
                watch.note(skipped, last=skipped == total)
            if save and (step == total or not watch.skipped(step)):  # a failing run keeps its last good state
                group.on_rank_zero(lambda: _save(job))
                saved_at = time.monotonic()
            if stop_signal:
                raise Interrupted(stop_signal)
            if validate:
                _validate(job, monitor, stop)
            if save:
                monitor.restart_clock()


def _validation_due(job: Job, step: int) -> bool:
    """During the run. The final weights are always scored."""
    epochs, total = job.trainer.config.eval.every, job.trainer.total_steps
    if epochs is None:
        epochs = math.ceil(total / job.epoch_steps / 4)
    return epochs > 0 and step % (epochs * job.epoch_steps) == 0 and step < total


def _checkpoint_due(job: Job, step: int) -> bool:
    return (
        step % (job.epoch_steps * job.trainer.config.train.checkpoint_epochs) == 0
        or step == job.trainer.total_steps
    )


def _save(job: Job) -> None:
    trainer = job.trainer
    save_checkpoint(job.run.checkpoints, trainer.state_dict(), trainer.config.train.checkpoint_count)
    if trainer.steps_done < trainer.total_steps:  # the last are written whether or not a step was left to do
        _save_weights(job)
    log.debug("Saved step %d.", trainer.steps_done)


def _save_weights(job: Job) -> None:
    trainer, category_ids = job.trainer, job.dataset.splits["train"].category_ids
    info = WeightsInfo(
        trainer.config,
        job.dataset.classes,
        category_ids,
        trainer.steps_done,
        trainer.total_steps,
        job.held_out,
    )
    save_weights(job.run.weights, trainer.exported, info)


def _validate(job: Job, monitor: Monitor, stop: StopRequest) -> None:
    """Each rank takes every n-th image. This step's checkpoint is written, so a signal need not wait."""
    trainer, group, records = job.trainer, job.trainer.group, job.dataset.splits["val"].records

    def progress(task: str, done: int, total: int, detail: str = "") -> None:
        if stop.signal:
            raise Interrupted(stop.signal)
        monitor.progress(task, done, total, detail)

    group.share_buffers(trainer.exported)
    with torch.compiler.set_stance("force_eager"):  # validation's many shapes are not worth compiling
        shards = group.from_each(
            lambda: follow_objects(
                Engine(trainer.exported, trainer.config, trainer.runtime),
                records[group.rank :: group.size],
                progress,
            )
        )
    followed = [shards[index % group.size][index // group.size] for index in range(len(records))]
    group.on_rank_zero(lambda: _report(job, followed, monitor))


def _report(job: Job, followed: list[Followed], monitor: Monitor) -> None:
    config, classes, split = job.trainer.config, job.dataset.classes, job.dataset.splits["val"]
    results = [image.result for image in followed]
    metrics = score(split, results, classes, detection_limit(split.records, config))
    pictures = draw_examples(split.records, results, classes, config.eval.pictures)
    monitor.validation(metrics, collect_funnel(split.records, followed).remaining(), pictures)
    if job.trainer.steps_done == job.trainer.total_steps:
        write_atomically(job.run.metrics, json.dumps(metrics, indent=2))
        log.info("%s", metrics_table(metrics))
