"""Stopping a run that has diverged.

Each loss is compared with the baseline, which is the loss of the first step. One spike does not stop a run,
because healthy runs have spikes too. A run is stopped in two cases: many of its recent steps have failed, or
its loss exploded and a much later validation, or the final one, detects almost nothing.
"""

import json
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from frcnn.data.loader.batch_sampler import training_batches
from frcnn.training.callbacks.events import Event
from frcnn.training.faults import Diverged
from frcnn.training.job import Job
from frcnn.training.metrics import LR
from frcnn.training.trainer import SKIPPED, TOTAL
from frcnn.utils.atomic import write_atomically
from frcnn.utils.runtime import native_precision

log = logging.getLogger(__name__)
MAX_FAILED, WITHIN_STEPS = 8, 40  # a run stops when 8 of its last 40 steps have failed
LOWEST_BASELINE = 2.0  # about an untrained head's loss; a fine-tuned or resumed run starts far below it
# Multiples of the baseline. One huge loss is an explosion, and so are two high losses in a row.
HUGE, HIGH = 1000, 20
DEAD_AP50, DEAD_AP50_MID_RUN = 0.05, 0.01  # after an explosion, a lower AP50 means no recovery
RECOVERY = 0.2  # the share of the schedule that a network has for recovering from an explosion
LOWER_LR = "The likely cause is too high a learning rate: lower train.lr, or raise train.warmup_steps."


class Failure(NamedTuple):
    """A step that was not finite, or whose loss was huge."""

    step: int
    images: set[str]
    finite: bool


class DivergenceCheck:
    """A callback that raises `Diverged`, with the likely cause, when the run has diverged."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.unread: list[Event] = []  # reading metrics waits for the GPU, so they are read in groups
        self.failures: deque[Failure] = deque()
        self.first_loss: float | None = None
        self.last_was_high = False
        self.explosion, self.exploded_at = "", 0  # the description and the step of the first explosion
        if job.run.explosion.exists():
            earlier = json.loads(job.run.explosion.read_bytes())
            if earlier["step"] <= job.trainer.steps_done:
                self.explosion, self.exploded_at = earlier["text"], earlier["step"]

    def on_step(self, event: Event) -> None:
        self.unread.append(event)
        if event.should_log:
            for each in self.unread:
                self._check(each)
            self.unread.clear()

    def on_validation(self, event: Event) -> None:
        if event.step - self.exploded_at >= RECOVERY * event.total_steps:
            self.require_recovery(event.metrics, DEAD_AP50_MID_RUN)

    def failed(self, step: int) -> bool:
        """Return whether `step` is one of the recent steps that failed."""
        return any(failure.step == step for failure in self.failures)

    def require_recovery(self, metrics: Mapping[str, Any], least: float = DEAD_AP50) -> None:
        """Raise `Diverged` if the loss has exploded earlier and the AP50 in `metrics` is below `least`.

        The score is used because the loss of a broken network returns to an ordinary value.
        """
        if self.explosion and metrics["ap50"] is not None and metrics["ap50"] < least:
            raise Diverged(
                f"The training diverged. {self.explosion} The network did not recover: its AP50 is "
                f"{metrics['ap50']:.3f}. {LOWER_LR}"
            )

    def _check(self, event: Event) -> None:
        if event.metrics[SKIPPED]:
            self._fail(event, finite=False)
            return
        loss = event.metrics[TOTAL]
        if self.first_loss is None:
            self.first_loss = loss
        times = loss / max(self.first_loss, LOWEST_BASELINE)
        if not self.explosion and (times > HUGE or (times > HIGH and self.last_was_high)):
            self.exploded_at = event.step
            self.explosion = (
                f"The loss exploded from {self.first_loss:.3g} to {loss:.3g} by step {event.step}, "
                f"at a learning rate of {event.metrics[LR]:.3g}."
            )
            write_atomically(self.job.run.explosion, json.dumps({"step": event.step, "text": self.explosion}))
            log.warning("%s If the scores stay low, lower train.lr.", self.explosion)
        self.last_was_high = times > HIGH
        if times > HUGE:
            self._fail(event, finite=True)

    def _fail(self, event: Event, finite: bool) -> None:
        """Record a failed step, and raise `Diverged` if too many recent steps have failed."""
        step, records = event.step, self.job.dataset.splits["train"].records
        trainer = self.job.trainer
        spec = next(training_batches(records, trainer.config, [step - 1], trainer.schedule))
        images = {
            piece.record.path or f"sample {piece.record.id}"
            for sample in spec.samples
            for piece in sample.pieces
        }
        if not finite:
            log.warning(
                "Step %d was not finite and was skipped. Its images: %s", step, ", ".join(sorted(images))
            )
        self.failures.append(Failure(step, images, finite))
        while self.failures[0].step <= step - WITHIN_STEPS:
            self.failures.popleft()
        ends_failing = step == event.total_steps and (step == 1 or self.failed(step - 1))
        if len(self.failures) >= MAX_FAILED or ends_failing:
            raise Diverged(self._explain())

    def _explain(self) -> str:
        """Return the message for a run whose steps keep failing."""
        runtime = self.job.trainer.runtime
        first, last, count = self.failures[0].step, self.failures[-1].step, len(self.failures)
        common = set.intersection(*(failure.images for failure in self.failures))
        if common and last - first >= count and not self.explosion:
            cause = f"All of these steps used {', '.join(sorted(common))}, so check that file and its labels."
        elif runtime.precision == "fp16" and not self.explosion:
            wider = "bf16" if native_precision(runtime.device) == "bf16" else "fp32"
            cause = f"The likely cause is an overflow in fp16: use precision={wider}, or lower train.lr."
        else:
            cause = f"{self.explosion} {LOWER_LR}".lstrip()
        huge = f"had over {HUGE} times the first loss"
        kinds = sorted({huge if failure.finite else "were not finite" for failure in self.failures})
        return (
            f"The training diverged: {count} of the steps {first} to {last} {' or '.join(kinds)}. {cause} "
            "Earlier checkpoints and weights, if there are any, were kept."
        )
