"""A whole training: from a config to a run folder."""

import json
import logging
import math
import time
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import torch

from frcnn.atomic import write_atomically
from frcnn.config import Config
from frcnn.data.batches import load_batches
from frcnn.data.plans import training_plans
from frcnn.evaluation.detect import detection_limit
from frcnn.evaluation.fates import Followed, collect_fates, follow_objects
from frcnn.evaluation.metrics import score
from frcnn.models.weights import WeightsInfo, save_weights
from frcnn.progress import Progress, silent
from frcnn.reports.drawing import draw_examples
from frcnn.reports.tables import metrics_table
from frcnn.run_folder import RunFolder
from frcnn.runtime import choose_runtime
from frcnn.training.checkpoints import save_checkpoint
from frcnn.training.faults import Interrupted, SkipWatch, StopRequest, deferred_signals, resumable
from frcnn.training.monitor import Monitor
from frcnn.training.preparation import Job, Request, prepare
from frcnn.training.team import join_team

log = logging.getLogger(__name__)


def train(
    config: Config,
    out: Path | None = None,
    name: str = "run",
    progress: Progress = silent,
    resume: bool = False,
) -> RunFolder:
    """Train, score the final weights, and return the run. With `resume`, go on with the run if it exists."""
    runtime = choose_runtime(config)
    with join_team(runtime.device) as team, ExitStack() as stack:
        job = prepare(Request(config, out, name, resume), runtime, team, progress, stack)
        learner, run = job.learner, job.run
        if learner.steps_done == learner.total_steps and team.from_leader(run.metrics.exists):
            log.info("%s has finished already. Its scores are in %s.", run.path, run.metrics.name)
            return run

        with resumable(run.path, team.size > 1), deferred_signals() as stop:
            processes = f", in {team.size} processes" * (team.size > 1)
            log.info("Training %d steps on %s%s, into %s", learner.total_steps, runtime, processes, run.path)
            with closing(Monitor(run.path if team.leads else None, learner, progress)) as monitor:
                _run_steps(job, monitor, stop)
                team.from_leader(lambda: _save_weights(job))
                _validate(job, monitor, stop)
    return run


def _run_steps(job: Job, monitor: Monitor, stop: StopRequest) -> None:
    learner, team, config = job.learner, job.learner.team, job.learner.model.config
    records, total, parts = job.dataset.splits["train"].records, learner.total_steps, config.train.accumulate
    plans = training_plans(records, config, range(learner.steps_done, total))
    own = (plan.part(team.rank * parts + i, team.size * parts) for plan in plans for i in range(parts))
    watch, saved_at = SkipWatch(records, config, learner.runtime.precision), time.monotonic()

    with closing(load_batches(own, config.data, learner.runtime.device)) as batches:
        for step in range(learner.steps_done + 1, total + 1):
            reading = learner.step(islice(batches, parts))

            overdue = time.monotonic() - saved_at >= 60 * config.train.checkpoint_minutes
            stop_signal, any_overdue = team.highest([stop.signal, overdue])
            validate = _validation_due(job, step)
            save = bool(stop_signal or any_overdue or validate or _checkpoint_due(job, step))

            for skipped in monitor.record(reading, read_now=save):
                watch.note(skipped, last=skipped == total)
            if save and (step == total or not watch.skipped(step)):  # a failing run keeps its last good state
                team.from_leader(lambda: _save(job))
                saved_at = time.monotonic()
            if stop_signal:
                raise Interrupted(stop_signal)
            if validate:
                _validate(job, monitor, stop)
            if save:
                monitor.restart_clock()


def _validation_due(job: Job, step: int) -> bool:
    """During the run. The final weights are always scored."""
    epochs, total = job.learner.model.config.eval.every, job.learner.total_steps
    if epochs is None:
        epochs = math.ceil(total / job.epoch_steps / 4)
    return epochs > 0 and step % (epochs * job.epoch_steps) == 0 and step < total


def _checkpoint_due(job: Job, step: int) -> bool:
    return (
        step % (job.epoch_steps * job.learner.config.checkpoint_epochs) == 0
        or step == job.learner.total_steps
    )


def _save(job: Job) -> None:
    learner = job.learner
    save_checkpoint(job.run.checkpoints, learner.state_dict(), learner.config.checkpoint_count)
    if learner.steps_done < learner.total_steps:  # the last are written whether or not a step was left to do
        _save_weights(job)
    log.debug("Saved step %d.", learner.steps_done)


def _save_weights(job: Job) -> None:
    learner, category_ids = job.learner, job.dataset.splits["train"].category_ids
    info = WeightsInfo(
        learner.model.config,
        job.dataset.classes,
        category_ids,
        learner.steps_done,
        learner.total_steps,
        job.held_out,
    )
    save_weights(job.run.weights, learner.product, info)


def _validate(job: Job, monitor: Monitor, stop: StopRequest) -> None:
    """Each rank takes every n-th image. This step's checkpoint is written, so a signal need not wait."""
    learner, team, records = job.learner, job.learner.team, job.dataset.splits["val"].records

    def progress(task: str, done: int, total: int, detail: str = "") -> None:
        if stop.signal:
            raise Interrupted(stop.signal)
        monitor.progress(task, done, total, detail)

    team.share_buffers(learner.product)
    with torch.compiler.set_stance("force_eager"):  # validation's many shapes are not worth compiling
        shards = team.from_each(
            lambda: follow_objects(
                learner.product, records[team.rank :: team.size], learner.runtime, progress
            )
        )
    followed = [shards[index % team.size][index // team.size] for index in range(len(records))]
    team.from_leader(lambda: _report(job, followed, monitor))


def _report(job: Job, followed: list[Followed], monitor: Monitor) -> None:
    config, classes, split = job.learner.model.config, job.dataset.classes, job.dataset.splits["val"]
    results = [image.result for image in followed]
    metrics = score(split, results, classes, detection_limit(split.records, config))
    pictures = draw_examples(split.records, results, classes, config.eval.pictures)
    monitor.validation(metrics, collect_fates(split.records, followed).funnel(), pictures)
    if job.learner.steps_done == job.learner.total_steps:
        write_atomically(job.run.metrics, json.dumps(metrics, indent=2))
        log.info("%s", metrics_table(metrics))
