"""The faults that can stop a training, and the message for each."""

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from frcnn.training.callbacks.dispatch import CallbackFailed
from frcnn.utils.errors import RunStopped, UserError, first_line
from frcnn.utils.memory import is_loader_failure, is_out_of_memory


class Diverged(UserError):
    """The training diverged. It is not offered for resuming, because it would diverge again."""


class Interrupted(UserError):
    """The signal with this `number`, such as SIGTERM, asked the training to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def resumable(folder: Path, distributed: bool) -> Iterator[None]:
    """Turn each fault that the run can be resumed from into a `RunStopped` that gives the cause."""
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
            f"The disk that holds {folder} is full. Free some space."
            if full
            else f"A file operation failed during the run in {folder} ({error}). Fix the cause."
        )
        raise RunStopped(f"{cause} The last checkpoint is not damaged.", folder) from error
    except (MemoryError, RuntimeError) as error:
        if is_loader_failure(error):
            raise RunStopped(
                "A loader worker died, most often because memory or /dev/shm ran out. Lower data.workers. "
                f"({first_line(error)})",
                folder,
            ) from error
        if is_out_of_memory(error):
            raise RunStopped(
                "Out of memory. To resume this run, lower eval.batch_size or, if BatchNorm is frozen, raise "
                "train.accumulate. For a new run, lower train.batch_size, input.short_side, "
                f"input.tile or proposal_target.samples. ({first_line(error)})",
                folder,
            ) from error
        if distributed and (isinstance(error, torch.distributed.DistError) or "gloo" in str(error)):
            raise RunStopped(
                "Lost contact with another rank. That rank's output shows the cause.", folder
            ) from error
        raise
