"""What every reader gives: the splits that it sees, and for each the labels just as they were written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from frcnn.data.folder import Folder, parent
from frcnn.data.problems import Problem
from frcnn.data.records import Box, ImageId


class Label(NamedTuple):
    name: str
    box: Box  # x1, y1, x2, y2, continuous, from 0
    difficult: bool = False
    crowd: bool = False
    area: float | None = None


class Entry(NamedTuple):
    id: ImageId
    source: str  # the file to name in a message
    image: str | None  # None when no file was found
    size: tuple[int, int] | None  # the recorded height and width
    labels: list[Label] | None  # None for an image that has no label file
    normalised: bool = False  # boxes are fractions of the image


@dataclass
class Reading:
    entries: list[Entry] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)  # declared classes in order, with their ids
    problems: list[Problem] = field(default_factory=list)


class Source(NamedTuple):
    """One split, not yet read."""

    name: str
    role: str | None  # train, val, trainval or test, where the name says so
    read: Callable[[], Reading]
    aliases: tuple[str, ...] = ()
    on_request: bool = False  # used only when data.train or data.val names it


def sources_by_folder(
    folder: Folder, files: Iterable[str], read: Callable[[Sequence[str]], Reading]
) -> list[Source]:
    """Splits for files that no list divides: one for each role in their folders' names.

    Every subfolder is a split too, on request.
    """
    by_folder = defaultdict(list)
    for path in files:
        by_folder[parent(path)].append(path)
    by_role: dict[str | None, list[str]] = defaultdict(list)
    by_name: dict[str, list[str]] = defaultdict(list)
    for place, paths in by_folder.items():
        by_role[folder.role_of(paths[0])] += paths
        parts = folder.relative(place).split("/")
        for key in {*parts, *("/".join(parts[: i + 1]) for i in range(len(parts)))} - {""}:
            by_name[key] += paths
    by_name["all"] = [path for paths in by_folder.values() for path in paths]
    rest = "all" if len(by_role) == 1 else "other"
    return [
        *(Source(key or rest, key, partial(read, paths)) for key, paths in by_role.items()),
        *(Source(key, None, partial(read, paths), on_request=True) for key, paths in sorted(by_name.items())),
    ]


def first_in_charge(*ways: list[Source]) -> list[Source]:
    """Of several ways to divide a dataset, the first that applies decides. The rest serve on request."""
    deciding = next((way for way in ways if any(not source.on_request for source in way)), [])
    return deciding + [
        source._replace(on_request=True) for way in ways if way is not deciding for source in way
    ]
