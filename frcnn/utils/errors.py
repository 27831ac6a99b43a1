"""The one exception for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class RunStopped(UserError):
    """A training that ended early, and that can be resumed from `folder`."""

    def __init__(self, message: str, folder: Path, status: int = 1) -> None:
        super().__init__(message)
        self.folder, self.status = folder, status


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
