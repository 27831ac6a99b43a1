"""What can stop a training, and what its user is told."""

import errno
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from frcnn.training.callbacks.dispatch import CallbackFailed
from frcnn.training.memory import is_out_of_memory
from frcnn.utils.errors import RunStopped, UserError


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


@contextmanager
def resumable(folder: Path, distributed: bool) -> Iterator[None]:
    """Turns each fault that a run can be resumed from into a `RunStopped` that names its cause."""
    try:
        yield
    except CallbackFailed as failed:
        raise failed.error from failed.error.__cause__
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
        if isinstance(error, MemoryError) or is_out_of_memory(error) or "can't allocate memory" in str(error):
            raise RunStopped(
                "Out of memory. To go on, lower eval.batch_size or, with frozen norms, raise "
                "train.accumulate. For a new run, lower train.batch_size, input.short_side, "
                "input.tile or proposal_target.samples.",
                folder,
            ) from error
        if "DataLoader worker" in str(error) or "shared memory" in str(error):
            advice = (
                "A loader worker died, most often because memory or /dev/shm ran out. Lower data.workers."
            )
            raise RunStopped(f"{advice} ({str(error).splitlines()[0]})", folder) from error
        if distributed and (isinstance(error, torch.distributed.DistError) or "gloo" in str(error)):
            raise RunStopped(
                "Lost contact with another rank. Its own output has the cause.", folder
            ) from error
        raise
