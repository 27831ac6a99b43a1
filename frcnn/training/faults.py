"""What can stop a training, and what its user is told."""

import errno
import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from frcnn.config import Config
from frcnn.data.batch_sampler import training_batches
from frcnn.data.records import Record
from frcnn.errors import RunStopped, UserError

log = logging.getLogger(__name__)
MAX_SKIPPED, WITHIN_STEPS = 8, 40


class Diverged(UserError):
    """Resuming would only repeat it."""


class Interrupted(UserError):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass
class StopRequest:
    signal: int = 0  # the first that arrived


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """SIGTERM and Ctrl-C only leave a note, for the loop to act on. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class SkipWatch:
    """Logs the steps that were skipped as not finite, and stops a run that has too many."""

    records: Sequence[Record]
    config: Config
    precision: str
    recent: deque[tuple[int, set[str]]] = field(default_factory=deque)  # steps, with their images

    def note(self, step: int, last: bool) -> None:
        spec = next(training_batches(self.records, self.config, range(step - 1, step)))
        images = {str(sample.record.path) for sample in spec.samples}
        log.warning("Step %d was not finite and was skipped. Its images: %s", step, ", ".join(sorted(images)))
        self.recent.append((step, images))
        while self.recent[0][0] <= step - WITHIN_STEPS:
            self.recent.popleft()
        ends_failing = last and (step == 1 or self.skipped(step - 1))
        if len(self.recent) >= MAX_SKIPPED or ends_failing:
            raise self._verdict()

    def skipped(self, step: int) -> bool:
        return any(step == skipped for skipped, _ in self.recent)

    def _verdict(self) -> Diverged:
        first, last = self.recent[0][0], self.recent[-1][0]
        common = set.intersection(*(images for _, images in self.recent))
        if common and last - first >= len(self.recent):
            cause = f"All of them hold {', '.join(sorted(common))}, so check that file and its labels."
        elif self.precision == "fp16":
            cause = "The likely cause is fp16's range: use precision=bf16 or fp32, or lower train.lr."
        else:
            cause = "The likely cause is too high a rate: lower train.lr, or raise train.warmup_steps."
        return Diverged(
            f"{len(self.recent)} of the steps {first} to {last} were not finite. {cause} "
            "The last good checkpoint and weights, if there are any, were kept."
        )


@contextmanager
def resumable(folder: Path, distributed: bool) -> Iterator[None]:
    """Turns each fault that a run can be resumed from into a `RunStopped` that names its cause."""
    try:
        yield
    except Diverged:
        raise
    except Interrupted as stop:
        message = f"Stopped by {signal.Signals(stop.number).name}."
        raise RunStopped(message, folder, status=128 + stop.number) from None
    except UserError as error:
        raise RunStopped(str(error), folder) from error
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = (
            "The disk is full. Free some space" if full else f"A file operation failed ({error}). Fix that"
        )
        raise RunStopped(f"{cause} for {folder}. The last checkpoint is whole.", folder) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise RunStopped(
                "Out of memory. To go on, lower eval.batch_size or, with frozen norms, raise "
                "train.accumulate. For a new run, lower train.batch_size, input.short_side, "
                "input.tile or proposal_target.samples.",
                folder,
            ) from error
        if "DataLoader worker" in str(error) or "shared memory" in str(error):
            advice = (
                "A loader process died, most often for want of memory or of /dev/shm. Lower data.workers."
            )
            raise RunStopped(f"{advice} ({str(error).splitlines()[0]})", folder) from error
        if distributed and (isinstance(error, torch.distributed.DistError) or "gloo" in str(error)):
            raise RunStopped(
                "Lost contact with another rank. Its own output has the cause.", folder
            ) from error
        raise
