"""Saves checkpoints and the latest weights during a run."""

import logging
import time
from collections.abc import Callable
from typing import Any

from frcnn.training.callbacks.events import Event
from frcnn.training.checkpoints import save_checkpoint
from frcnn.training.job import Job
from frcnn.weights.file import save_weights
from frcnn.weights.metadata import to_metadata

log = logging.getLogger(__name__)


class Checkpointer:
    """The callback that writes checkpoints/ and model.safetensors."""

    def __init__(self, job: Job, failed: Callable[[int], bool]) -> None:
        """`failed` says whether a step failed. Such a step is not saved, so the last good state is kept."""
        self.job, self.failed, self.saved_at = job, failed, time.monotonic()

    def is_due(self, step: int) -> bool:
        """Return whether enough epochs or minutes have passed since the last checkpoint."""
        config = self.job.trainer.config.train
        overdue = time.monotonic() - self.saved_at >= 60 * config.checkpoint_minutes
        return overdue or step % (self.job.epoch_steps * config.checkpoint_epochs) == 0

    def on_step(self, event: Event) -> None:
        last = event.should_stop or event.step == event.total_steps
        if event.should_save and (last or not self.failed(event.step)):
            trainer, budget = self.job.trainer, self.job.budget
            state = trainer.state_dict() | {"metadata": to_metadata(self.job.weights_info())}
            if budget:
                state["seconds"] = budget.spent
            save_checkpoint(self.job.run.checkpoints, state, trainer.config.train.checkpoint_count)
            if not last:
                self.save_weights(final=False)
            log.debug("Saved step %d.", event.step)
            self.saved_at = time.monotonic()

    def save_weights(self, final: bool, **thresholds: Any) -> None:
        """Write model.safetensors. `final` marks the training as finished, even if it was stopped early."""
        info = self.job.weights_info()
        if final:
            info = info._replace(total_steps=info.step, **thresholds)
        save_weights(self.job.run.weights, self.job.trainer.saved_model, info)
