"""How long-running library code tells its caller how far it has come."""

from typing import Protocol


class Progress(Protocol):
    """A function that is told how far a task has come.

    A `total` of 0 means that the total is unknown. The task has ended when `done` equals `total`.
    """

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None: ...


def silent(task: str, done: int, total: int, detail: str = "") -> None:
    """Ignore a progress report. This is the default `Progress`."""
