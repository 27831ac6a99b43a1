"""Showing messages and progress bars. A user's text is never interpreted as markup or control codes."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from frcnn.utils.text import printable

LINE_SECONDS = 20  # the time between progress lines when the output is a file or a pipe


class Terminal(logging.Handler):
    """A log handler that prints the library's messages. It is also a `Progress` that draws progress bars."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.console = Console(quiet=os.environ.get("RANK", "0") != "0")  # only rank 0 prints
        self.live = Live(console=self.console, transient=True, refresh_per_second=4)
        self.started: dict[str, tuple[float, int]] = {}  # each task's time and count when it began
        self.last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self.console.print(Text(printable(record.getMessage()), style), soft_wrap=True)

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        first = task not in self.started
        since, done_before = self.started.setdefault(task, (now, done))
        count = f"{done}/{total}" if 0 < total < 10**6 else f"{done / total:.0%}" if total else ""
        left = (now - since) / (done - done_before) * (total - done) if total > done > done_before else None
        status = count + (f"  {timedelta(seconds=round(left))} left" if left is not None else "")
        if done == total:
            del self.started[task]

        if self.console.is_terminal:
            row = Table.grid(padding=(0, 1))
            row.add_row(Text(printable(task)), ProgressBar(total or None, done, width=30), Text(status))
            self.live.update("" if done == total else Group(row, Text(printable(detail))))
        elif now - self.last_line > LINE_SECONDS or (detail and (first or done == total)):
            self.last_line = now
            self.console.print(Text(printable(f"{task} {status}  {detail}".rstrip())), soft_wrap=True)


@contextmanager
def open_terminal(verbose: bool = False) -> Iterator[Terminal]:
    """Print the library's messages until the block ends. With `verbose`, print its debug messages too."""
    terminal, logger = Terminal(logging.DEBUG if verbose else logging.INFO), logging.getLogger("frcnn")
    level_before = logger.level
    logger.setLevel(terminal.level)
    logger.addHandler(terminal)
    if terminal.console.is_terminal:
        terminal.live.start()
    try:
        yield terminal
    finally:
        terminal.live.stop()
        logger.removeHandler(terminal)
        logger.setLevel(level_before)
