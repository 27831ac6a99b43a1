"""What every reader gives: the splits that it sees, and for each the labels just as they were written."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from json import JSONDecodeError
from typing import Any, NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import peek
from frcnn.data.discovery.folder import Folder, parent
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box, ImageId

EXPORT_AGAIN = "Fix the file, or export it again."


class Label(NamedTuple):
    name: str
    box: Box  # x1, y1, x2, y2, continuous, from 0
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    shape: str = "box"  # what was drawn; see shapes.py


class ImageEntry(NamedTuple):
    id: ImageId
    source: str  # the file to name in a message
    image: str | None  # None when no file was found
    size: tuple[int, int] | None  # the recorded height and width
    labels: list[Label] | None  # None for an image that has no label file
    normalised: bool = False  # boxes are fractions of the image
    moved_from: str = ""  # the folder that was written for the image, where it was found in another


@dataclass
class Annotations:
    """One split's labels."""

    entries: list[ImageEntry] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)  # declared classes in order, with their ids
    problems: list[Problem] = field(default_factory=list)
    class_lists: list[Collection[str]] = field(default_factory=list)  # a list's names are different classes
    ids: dict[int, str] = field(default_factory=dict)  # every declared id, also a name's second

    def declare(self, path: str, names: Mapping[int, str], used: Collection[object]) -> None:
        """Adds the class list of the file `path`. A name with two numbers keeps the first that is `used`."""
        self.class_lists.append(set(names.values()))
        self.ids |= names
        numbers = defaultdict(list)
        for number, name in names.items():
            numbers[name].append(number)
        for name, own in numbers.items():
            self.categories.setdefault(name, min(own, key=lambda number: number not in used))
            if len(own) > 1:
                cause = f"the class '{name}' has the numbers {' and '.join(map(str, own))}"
                self.problems.append(Problem(path, cause, "They were merged."))


class SplitSource(NamedTuple):
    """One split, not yet read."""

    name: str
    role: str | None  # train, val, trainval or test, where the name says so
    read: Callable[[], Annotations]
    aliases: tuple[str, ...] = ()
    on_request: bool = False  # used only when data.train or data.val names it
    origin: str = ""  # which of several datasets it belongs to


class Prelabelled(NamedTuple):
    """An image and its detections, which a format's writer saves as labels."""

    name: str  # its path below the folder of images
    height: int
    width: int
    objects: Any  # with boxes in the image's pixels, labels and scores

    def rows(self, classes: Sequence[str]) -> list[tuple[str, Box, float]]:
        """Return the class name, box and score of each object, rounded for a text file."""
        if isinstance(self.objects, list):
            return self.objects
        columns = self.objects.labels.tolist(), self.objects.boxes.tolist(), self.objects.scores.tolist()
        return [
            (classes[label], (round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2)), round(score, 4))
            for label, (x1, y1, x2, y2), score in zip(*columns, strict=True)
        ]


Files = Iterator[tuple[str, str]]  # each with its path in the dataset, and its text


class Format(NamedTuple):
    """A row of the table of formats."""

    name: str  # as data.format gives it
    suffixes: tuple[str, ...]  # of its label files
    signature: re.Pattern[str]  # found near the start of a file that holds labels
    find_sources: Callable[
        [Folder, DataSection], list[SplitSource]
    ]  # none when the folder is not in this format
    write: Callable[[Sequence[Prelabelled], Sequence[str]], Files] | None = None  # images and classes
    image_folder: str = "images"  # where the writer expects the images


def files_like(folder: Folder, pattern: re.Pattern[str], *endings: str) -> list[str]:
    return [path for path in folder.files(*endings) if pattern.search(peek(path))]


@contextmanager
def reporting(problems: list[Problem], place: str) -> Iterator[None]:
    """A fault in a file becomes a problem, as does content that is not laid out as its tool writes it."""
    try:
        yield
    except BadFile as error:
        problems.append(error.at(place))
    except JSONDecodeError as error:
        problems.append(Problem(place, f"malformed JSON ({error.msg})", EXPORT_AGAIN, fatal=True))
    except KeyError as error:
        problems.append(Problem(place, f"lacks {error}", EXPORT_AGAIN, fatal=True))
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        problems.append(Problem(place, f"has a value of the wrong form ({error})", EXPORT_AGAIN, fatal=True))


def sources_by_folder(
    folder: Folder, files: Iterable[str], read: Callable[[Sequence[str]], Annotations]
) -> list[SplitSource]:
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
        *(SplitSource(key or rest, key, partial(read, paths)) for key, paths in by_role.items()),
        *(
            SplitSource(key, None, partial(read, paths), on_request=True)
            for key, paths in sorted(by_name.items())
        ),
    ]


def first_that_applies(*ways: list[SplitSource]) -> list[SplitSource]:
    """Of several ways to divide a dataset, the first is the default. The rest serve on request."""
    deciding = next((way for way in ways if any(not source.on_request for source in way)), [])
    return deciding + [
        source._replace(on_request=True) for way in ways if way is not deciding for source in way
    ]
