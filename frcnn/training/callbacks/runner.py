"""Turning the training loop's steps and validations into events for the callbacks."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from frcnn.config import dump_config
from frcnn.data.records import Record
from frcnn.structures.batch import Batch
from frcnn.training.batch_picture import draw_batch
from frcnn.training.callbacks.best import BestWeights
from frcnn.training.callbacks.checkpointer import Checkpointer
from frcnn.training.callbacks.dispatch import dispatch
from frcnn.training.callbacks.divergence import DivergenceCheck
from frcnn.training.callbacks.events import Event, LazyMetrics
from frcnn.training.callbacks.progress import ProgressBar
from frcnn.training.callbacks.tensorboard import TensorBoard
from frcnn.training.job import Job
from frcnn.training.metrics import fetch_metrics, mean_metrics
from frcnn.training.validation import Validated, validation_event
from frcnn.utils.atomic import write_atomically
from frcnn.utils.progress import Progress

DRAWN_BATCHES = 3


class CallbackRunner:
    """Runs the callbacks on rank 0. Every rank must call its methods, and gets rank 0's result."""

    def __init__(self, job: Job, callbacks: Sequence[object], progress: Progress) -> None:
        self.job, self.trainer, self.group = job, job.trainer, job.trainer.group
        self.first_step = self.trainer.steps_done + 1
        self.unlogged: list[LazyMetrics] = []
        self.since = time.perf_counter()
        self.drawn = 0  # the last step whose batch was drawn
        self.scores = ""  # the last validation's scores, as JSON
        self.thresholds: dict[str, Any] = {}  # its score thresholds with the best F1, as `WeightsInfo` fields
        if self.group.is_rank_zero:
            self.tensorboard = TensorBoard(job.run.path, self.first_step, self.trainer.config)
            self.divergence = DivergenceCheck(job)
            self.checkpointer = Checkpointer(job, self.divergence.failed)
            built_in = [self.tensorboard, ProgressBar(progress), self.divergence, self.checkpointer]
            if self.trainer.config.eval.keep_best or self.trainer.config.train.patience:
                built_in.append(BestWeights(job, lambda: self.thresholds))
            self.dispatch = partial(dispatch, users=callbacks, built_in=built_in)

    def batch(self, batch: Batch) -> Batch:
        """Return the batch unchanged. In the first few steps, also draw it in TensorBoard."""
        step = self.trainer.steps_done + 1
        if (
            self.group.is_rank_zero
            and self.drawn < step <= DRAWN_BATCHES
            and self.trainer.config.eval.pictures
        ):
            self.drawn = step
            self.tensorboard.add(step, {}, {f"batches/{step}": draw_batch(batch, self.job.dataset.classes)})
        return batch

    def step(self, metrics: Mapping[str, Tensor], save: bool) -> bool:
        """Call `on_step`, and return whether to stop. `save` forces a checkpoint, even if none is due."""
        return self.group.on_rank_zero(lambda: self._step(metrics, save))

    def validation(self, records: list[Record], validated: Sequence[Validated]) -> bool:
        """Score the detections, call `on_validation`, and return whether to stop."""
        return self.group.on_rank_zero(lambda: self._validation(records, validated))

    def save_final_weights(self) -> None:
        """Write the weights file, marked as fully trained."""
        self.group.on_rank_zero(lambda: self.checkpointer.save_weights(final=True))

    def end(self) -> None:
        """Write metrics.json, which marks the run as finished, and call `on_end`."""
        self.group.on_rank_zero(self._end)

    def close(self) -> None:
        if self.group.is_rank_zero:
            self.tensorboard.close()

    def _step(self, tensors: Mapping[str, Tensor], save: bool) -> bool:
        step, config = self.trainer.steps_done, self.trainer.config.train
        metrics = LazyMetrics(partial(fetch_metrics, tensors, self.trainer.lr))
        self.unlogged.append(metrics)
        save = save or self.checkpointer.is_due(step)
        event = Event(
            step,
            self.trainer.total_steps,
            self.job.run.path,
            metrics,
            means=LazyMetrics(partial(mean_metrics, tuple(self.unlogged), config.batch_size, self.since)),
            should_log=save or step == self.first_step or step % config.log_every == 0,
            should_save=save,
        )
        stop = self.dispatch("on_step", event)
        if event.should_log:
            self.unlogged.clear()
            self.since = time.perf_counter()
        return stop

    def _validation(self, records: list[Record], validated: Sequence[Validated]) -> bool:
        event, self.thresholds = validation_event(self.job, records, validated)
        self.scores = json.dumps(event.metrics, indent=2)
        stop = self.dispatch("on_validation", event)
        self.since = time.perf_counter()  # a validation does not count against the throughput
        return stop

    def _end(self) -> None:
        scores = json.loads(self.scores)
        self.divergence.require_recovery(scores)
        if self.thresholds:
            self.checkpointer.save_weights(final=True, **self.thresholds)
        write_atomically(self.job.run.metrics, self.scores)
        if self.job.budget:
            write_atomically(self.job.run.config, dump_config(self.job.config_as_run()))
        self.dispatch(
            "on_end", Event(self.trainer.steps_done, self.trainer.total_steps, self.job.run.path, scores)
        )
