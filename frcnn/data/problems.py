"""The problems found in a dataset, and their text for the terminal and the log."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Problem(NamedTuple):
    """One thing that is wrong with a dataset. Problems with the same `action` are shown as one kind."""

    file: str
    cause: str
    action: str  # what was done about it or, for a fatal problem, what the user can do
    fatal: bool = False  # training cannot start until the user fixes it
    minor: bool = False  # it needs no decision from the user, so only the full list shows it


class BadFile(Exception):
    """A fault in one file. Readers collect these as fatal problems, so that all are reported together."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix

    def at(self, file: str) -> Problem:
        """Return this fault as a fatal problem of `file`."""
        return Problem(file, self.cause, self.fix, fatal=True)


def brief_summary(problems: Iterable[Problem], roots: Sequence[Path] = (), max_kinds: int = 4) -> str:
    """Return one line for each kind of problem that the user must know about, or "" if there is none.

    Args:
        problems: The dataset's problems. Minor ones are left out.
        roots: The dataset's folders. Paths inside them are shortened to start at the folder's name.
        max_kinds: The number of kinds to show. Fatal kinds are always shown, and come first.

    Example:
        >>> print(brief_summary([Problem(name, "has no label file", "It was left out.") for name in "abc"]))
          a: has no label file (and 2 more like it). It was left out.
    """
    kinds = _by_kind(problem for problem in problems if not problem.minor)
    shown = max(max_kinds, sum(first.fatal for first, *_ in kinds))
    lines = []
    for first, *others in kinds[:shown]:
        more = f" (and {len(others)} more like it)" if others else ""
        lines.append(f"  {first.file}: {first.cause}{more}. {first.action}")
    if hidden := len(kinds[shown:]):
        lines.append(f"  `frcnn check --verbose` lists {counted(hidden, 'more kind')} of problem.")
    text = "\n".join(lines)
    for root in roots:
        text = text.replace(root.resolve().as_posix(), root.resolve().name or "/")
    return text


def full_list(problems: Iterable[Problem], examples: int = 50) -> str:
    """Return all kinds of problem, fatal ones first, each with up to `examples` files and a count."""
    lines = []
    for kind in _by_kind(problems):
        lines += [f"  {problem.file}: {problem.cause}" for problem in kind[:examples]]
        if len(kind) > examples:
            lines.append(f"  and {len(kind) - examples} more")
        lines.append(f"    -> {kind[0].action}" + (f" ({len(kind)} cases)" if len(kind) > 1 else ""))
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 image" or "3 boxes"."""
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count} {noun}{ending}"


def _by_kind(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Group the problems by their action. Fatal kinds come first, and minor kinds last."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[not problem.fatal, problem.minor, problem.action].append(problem)
    return [kinds[key] for key in sorted(kinds, key=lambda key: key[:2])]
