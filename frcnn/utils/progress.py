"""How long-running library code tells its caller how far it has come."""

from typing import Protocol


class Progress(Protocol):
    """Called as work advances. A `total` of 0 is unknown; `done == total` ends the task."""

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None: ...


def silent(task: str, done: int, total: int, detail: str = "") -> None:
    """The `Progress` of a caller that shows nothing."""
