"""What is wrong with a dataset, and what was done about it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Problem(NamedTuple):
    file: str
    cause: str
    action: str  # what was done or, when fatal, the user's choices. Problems of one kind share it.
    fatal: bool = False


class BadFile(Exception):
    """Raised for one file and collected as a fatal `Problem`, so that all are reported together."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix

    def at(self, file: str) -> Problem:
        return Problem(file, self.cause, self.fix, fatal=True)


def summarise(problems: Iterable[Problem], examples: int) -> str:
    """The problems by kind, fatal ones first, with a count and up to `examples` files of each."""
    kinds: dict[tuple[bool, str], list[Problem]] = defaultdict(list)
    for problem in problems:
        kinds[problem.fatal, problem.action].append(problem)
    lines = []
    for (_, action), found in sorted(kinds.items(), key=lambda kind: not kind[0][0]):
        lines += [f"  {problem.file}: {problem.cause}" for problem in found[:examples]]
        if len(found) > examples:
            lines.append(f"  and {len(found) - examples} more")
        lines.append(f"    -> {action}" + (f" ({len(found)} cases)" if len(found) > 1 else ""))
    return "\n".join(lines)
