"""Stopping `predict` on Ctrl-C or SIGTERM at a point where its files can be closed properly."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frcnn.utils.errors import RunStopped
from frcnn.utils.progress import Progress
from frcnn.utils.signals import deferred_signals


@contextmanager
def stopping_at_progress(
    progress: Progress, folder: Path, stopping_is_normal: bool = False
) -> Iterator[Progress]:
    """Yield a wrapper of `progress` that raises `KeyboardInterrupt` after Ctrl-C or SIGTERM has arrived.

    The work therefore stops between two images, frames or tiles, and never in the middle of a write. SIGTERM
    leaves the block as a `RunStopped` for the output `folder`. With `stopping_is_normal`, which suits a
    live source, either signal just ends the block.
    """
    with deferred_signals() as request:

        def report_or_stop(task: str, done: int, total: int, detail: str = "") -> None:
            progress(task, done, total, detail)
            if request.signal and done != total:  # a task that is complete may still save its result
                raise KeyboardInterrupt

        try:
            yield report_or_stop
            if request.signal:
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            if stopping_is_normal:
                return
            if request.signal == signal.SIGTERM:
                raise RunStopped("Stopped by SIGTERM.", folder, status=128 + request.signal) from None
            raise
