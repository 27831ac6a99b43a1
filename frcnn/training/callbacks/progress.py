"""Showing a run's progress in the progress bar and in the log."""

import logging

from frcnn.evaluation.summary import ap_text
from frcnn.training.callbacks.events import Event
from frcnn.training.metrics import LR, SPEED
from frcnn.utils.progress import Progress

log = logging.getLogger(__name__)


class ProgressBar:
    """A callback that reports the speed, the losses and the validation scores."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self.line = progress, ""

    def on_step(self, event: Event) -> None:
        if event.should_log:
            losses = "  ".join(
                f"{tag.removeprefix('loss/')} {value:.3f}"
                for tag, value in event.means.items()
                if tag.startswith("loss/")
            )
            self.line = f"{event.means[SPEED]:.1f} img/s  loss: {losses or 'not finite'}"
            log.debug("step %d/%d  lr %.3g  %s", event.step, event.total_steps, event.means[LR], self.line)
        self.progress(
            "Training", event.step, event.step if event.should_stop else event.total_steps, self.line
        )

    def on_validation(self, event: Event) -> None:
        level = logging.INFO if event.step < event.total_steps else logging.DEBUG  # the summary follows
        log.log(level, "Validation at step %d: %s", event.step, ap_text(event.metrics))

    def on_end(self, event: Event) -> None:
        if event.step < event.total_steps:
            log.info("A callback ended the run at step %d of %d.", event.step, event.total_steps)
