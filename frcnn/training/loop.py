"""A whole training: from a config to a run folder."""

import logging
import math
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from frcnn.config import Config
from frcnn.data.batch_sampler import training_batches
from frcnn.data.batches import load_batches
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts, as_parts
from frcnn.progress import Progress, silent
from frcnn.run_folder import RunFolder
from frcnn.runtime import choose_runtime
from frcnn.training.callbacks.dispatch import check_callbacks
from frcnn.training.callbacks.runner import CallbackRunner
from frcnn.training.distributed import join_process_group
from frcnn.training.faults import Interrupted, StopRequest, deferred_signals, resumable
from frcnn.training.preparation import Job, Request, prepare
from frcnn.training.validation import detect_on_all_ranks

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
) -> RunFolder:
    """Train, score the final weights, and return the run. With `resume`, go on with the run if it exists."""
    callbacks = check_callbacks(callbacks)
    runtime = choose_runtime(config)
    with join_process_group(runtime.device) as group, ExitStack() as stack:
        job = prepare(
            Request(config, out, name, resume, data, transform, as_parts(parts)),
            runtime,
            group,
            progress,
            stack,
        )
        trainer, run = job.trainer, job.run
        if group.on_rank_zero(run.metrics.exists):
            log.info("%s has finished already. Its scores are in %s.", run.path, run.metrics.name)
            return run

        with resumable(run.path, group.size > 1), deferred_signals() as stop:
            processes = f", in {group.size} processes" * (group.size > 1)
            log.info("Training %d steps on %s%s, into %s", trainer.total_steps, runtime, processes, run.path)
            with closing(CallbackRunner(job, callbacks, progress)) as runner:
                scored = _run_steps(job, runner, stop, progress)
                runner.save_final_weights()
                if not scored:
                    _validate(job, runner, stop, progress)
                runner.end()
    return run


def _run_steps(job: Job, runner: CallbackRunner, stop: StopRequest, progress: Progress) -> bool:
    """Until the last step, or until a callback stops the run. Returns whether that step has been scored."""
    trainer, group, config = job.trainer, job.trainer.group, job.trainer.config
    total, accumulate = trainer.total_steps, config.train.accumulate
    specs = training_batches(job.dataset.splits["train"].records, config, range(trainer.steps_done, total))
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
        for step in range(trainer.steps_done + 1, total + 1):
            metrics = trainer.step(islice(batches, accumulate))

            (signal,) = group.highest([stop.signal])
            validate = _validation_due(job, step)
            if runner.step(metrics, save=bool(signal) or validate or step == total):
                return False
            if signal:
                raise Interrupted(signal)
            if validate and _validate(job, runner, stop, progress):
                return True
    return False


def _validation_due(job: Job, step: int) -> bool:
    """During the run. The final weights are always scored."""
    epochs, total = job.trainer.config.eval.every, job.trainer.total_steps
    if epochs is None:
        epochs = math.ceil(total / job.epoch_steps / 4)
    return epochs > 0 and step % (epochs * job.epoch_steps) == 0 and step < total


def _validate(job: Job, runner: CallbackRunner, stop: StopRequest, progress: Progress) -> bool:
    """Returns whether a callback stops the run. This step has been saved, so a signal need not wait."""

    def progress_or_stop(task: str, done: int, total: int, detail: str = "") -> None:
        if stop.signal:
            raise Interrupted(stop.signal)
        progress(task, done, total, detail)

    return runner.validation(detect_on_all_ranks(job, progress_or_stop))
