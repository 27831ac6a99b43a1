"""Runs a training: starts or resumes the run, takes the steps, validates, and ends it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from frcnn.config import Config
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import load_batches
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts, as_parts
from frcnn.training import budget
from frcnn.training.callbacks.dispatch import check_callbacks
from frcnn.training.callbacks.runner import CallbackRunner
from frcnn.training.distributed import join_process_group
from frcnn.training.ending import log_ending
from frcnn.training.faults import Interrupted, resumable
from frcnn.training.job import Job, Request
from frcnn.training.new_run import dry_run, start_run
from frcnn.training.resume_run import resume_run
from frcnn.training.trial import working_runtime
from frcnn.training.validation import validate_on_all_ranks
from frcnn.utils.progress import Progress, silent
from frcnn.utils.signals import StopRequest, deferred_signals
from frcnn.weights.run_folder import RunFolder, find_resumable

log = logging.getLogger(__name__)


def train(
    config: Config,
    out: Path | None = None,
    name: str = "run",
    progress: Progress = silent,
    resume: bool = False,
    callbacks: Iterable[object] = (),
    data: Data | None = None,
    transform: Transform | None = None,
    parts: Parts | None = None,
    started: float | None = None,
) -> RunFolder:
    """Train, score the final weights, and return the run. `frcnn.train` describes the arguments."""
    callbacks = check_callbacks(callbacks)
    request = Request(config, out, name, data, transform, as_parts(parts), progress, started or budget.now())
    runtime = working_runtime(config)
    with join_process_group(runtime.device) as group, ExitStack() as stack:
        earlier = group.on_rank_zero(lambda: find_resumable(out, name) if resume else None)
        if earlier is None:
            job = start_run(request, runtime, group, stack)
        elif resumed := resume_run(earlier, request, runtime, group, stack):
            job = resumed
        else:
            log.info("%s has finished already. Its scores are in %s.", earlier.path, earlier.metrics.name)
            return earlier

        with resumable(job.run.path, group.size > 1), deferred_signals() as stop:
            processes = f" from {group.size} processes" * (group.size > 1)
            log.info("Writing the run%s to %s", processes, job.run.path)
            with closing(CallbackRunner(job, callbacks, progress)) as runner:
                scored = _run_steps(job, runner, stop, progress)
                runner.save_final_weights()
                if not scored:
                    _validate(job, runner, stop, progress)
                runner.end()
        if group.is_rank_zero:
            from_python = bool(request.python_objects()) or data is not None
            log_ending(job.run, job.trainer.config, job.dataset.format, from_python)
    return job.run


def plan(config: Config, progress: Progress = silent, started: float | None = None) -> dict[str, Any]:
    """Return the settings that `train` would choose for a new run, with the time and memory to expect."""
    request = Request(config, None, "", None, None, Parts(), progress, started or budget.now())
    runtime = working_runtime(config)
    with join_process_group(runtime.device) as group:
        return dry_run(request, runtime, group)


def _run_steps(job: Job, runner: CallbackRunner, stop: StopRequest, progress: Progress) -> bool:
    """Take steps until the schedule ends or a callback stops the run.

    Return True if the final weights have been validated already, because a validation stopped the run.
    """
    trainer, group, config = job.trainer, job.trainer.group, job.trainer.config
    accumulate, interval, drawn = config.train.accumulate, job.validation_interval, trainer.steps_done

    def steps_to_draw() -> Iterator[int]:
        """Yield the steps for the loader to prepare, and count how far ahead of the trainer it is."""
        nonlocal drawn
        while drawn < trainer.total_steps:
            drawn += 1
            yield drawn - 1

    def validation_due(step: int) -> bool:
        """Return whether to validate after this step. The caller validates after the last step."""
        return interval > 0 and step % interval == 0 and 0 < step < trainer.total_steps

    # The previous command may have stopped during a validation that picks the best weights or stops early.
    repeats = (config.eval.keep_best or config.train.patience) and validation_due(trainer.steps_done)
    if repeats and _validate(job, runner, stop, progress):
        return True

    specs = training_batches(job.dataset.splits["train"].records, config, steps_to_draw(), trainer.schedule)
    micro_batches = (
        spec.part(group.rank * accumulate + i, group.size * accumulate)
        for spec in specs
        for i in range(accumulate)
    )
    batches = load_batches(
        micro_batches,
        config.data,
        trainer.runtime.device,
        transform=job.request.transform,
        num_classes=len(job.dataset.classes),
    )
    with closing(batches):
        while trainer.steps_done < trainer.total_steps:
            since = budget.now()
            metrics = trainer.step(map(runner.batch, islice(batches, accumulate)))
            if job.budget and trainer.was_warming_up:
                job.budget.leave_out(since)

            step = trainer.steps_done
            signal, fixed = group.highest([stop.signal, drawn])
            if job.budget:
                _keep_to_budget(job, job.budget, fixed)
            validate = validation_due(step)
            if runner.step(metrics, save=bool(signal) or validate or step == trainer.total_steps):
                return False
            if signal:
                raise Interrupted(signal)
            if validate and _validate(job, runner, stop, progress):
                return True
    return False


def _keep_to_budget(job: Job, allowed: budget.Budget, drawn: int) -> None:
    """Change the run's length if the time budget requires it. The first process decides for all."""
    trainer, length = job.trainer, None
    start = max(drawn, trainer.schedule.plans[-1].start + 1)
    if trainer.group.is_rank_zero:
        length = allowed.new_length(trainer.steps_done, start, trainer.total_steps, job.validation_interval)
    (length,) = trainer.group.highest([length or 0])
    if length:
        trainer.schedule.replan(start, length)


def _validate(job: Job, runner: CallbackRunner, stop: StopRequest, progress: Progress) -> bool:
    """Validate, and return whether a callback stops the run.

    A checkpoint was written just before, so Ctrl-C or SIGTERM may interrupt the validation at once.
    """

    def progress_or_stop(task: str, done: int, total: int, detail: str = "") -> None:
        if stop.signal:
            raise Interrupted(stop.signal)
        progress(task, done, total, detail)

    with job.budget.validating() if job.budget else nullcontext():
        return runner.validation(*validate_on_all_ranks(job, progress_or_stop))
