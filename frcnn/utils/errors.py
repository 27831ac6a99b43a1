"""The exceptions for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """An error in the input. The message gives the cause and the fix, and is shown without a traceback."""


class RunStopped(UserError):
    """A training or a prediction ended early. `folder` holds its work, and `status` is the exit status."""

    def __init__(self, message: str, folder: Path, status: int = 1) -> None:
        super().__init__(message)
        self.folder, self.status = folder, status


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name most like `word`, or an empty string if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, up to 200 characters, or its type if it has none."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
