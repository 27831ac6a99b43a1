"""The types that every format uses: splits, and the labels of each image as they were written."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box, ImageId
from frcnn.structures.shapes import Shape

EXPORT_AGAIN = "Fix the file, or export it again."


class Label(NamedTuple):
    """One drawn object or region."""

    name: str  # its class, which may be empty
    box: Box  # x1, y1, x2, y2 in continuous pixels, counted from 0
    difficult: bool = False
    crowd: bool = False
    area: float | None = None  # in square pixels, if the file records it
    kind: str = "box"  # what was drawn, as a word for messages
    shape: Shape | None = None  # in the same units as `box`; None for an upright box
    ignored: bool = False  # a region that is neither object nor background, for every class
    fault: str = ""  # why its polygon or mask could not be read, to follow "the polygon or mask"
    mask_size: tuple[int, int] | None = None  # the height and width of a mask that should cover the image


class ImageEntry(NamedTuple):
    """One image and its labels, before they are checked against the image file."""

    id: ImageId
    source: str  # where the labels are, for messages: a file, or a file and an image in it
    image: str | None  # None when no image file was found
    size: tuple[int, int] | None  # the recorded height and width
    labels: list[Label] | None  # None for an image that has no label file
    normalised: bool = False  # the labels are in fractions of the image
    moved_from: str = ""  # the image's folder according to the labels, if the image was found in another
    listed_in: str = ""  # the label file, if it is one that labels many images


@dataclass
class Annotations:
    """The labels of one split, with the classes that its files declare and the problems found in them."""

    entries: list[ImageEntry] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)  # declared classes in order, with their ids
    problems: list[Problem] = field(default_factory=list)
    class_lists: list[Collection[str]] = field(default_factory=list)  # a list's names are never merged
    ids: dict[int, str] = field(default_factory=dict)  # every declared id; a class may have several

    def declare(self, path: str, names: Mapping[int, str], used: Collection[object]) -> None:
        """Add the class list of the file `path`. A class with several ids gets the first `used` one."""
        self.class_lists.append(set(names.values()))
        self.ids |= names
        numbers = defaultdict(list)
        for number, name in names.items():
            numbers[name].append(number)
        for name, own in numbers.items():
            self.categories.setdefault(name, min(own, key=lambda number: number not in used))
            if len(own) > 1:
                cause = f"the class '{name}' has the numbers {' and '.join(map(str, own))}"
                self.problems.append(Problem(path, cause, "Objects with any of these numbers are one class."))


class SplitSource(NamedTuple):
    """One split of a dataset, with the function that reads it."""

    name: str
    role: str | None  # train, val, trainval or test, if the name shows it
    read: Callable[[], Annotations]
    aliases: tuple[str, ...] = ()  # other names that data.train and data.val accept
    on_request: bool = False  # used only when data.train or data.val asks for it
    origin: str = ""  # which of several datasets it belongs to
    subfolders: frozenset[str] = frozenset()  # folder names that select it along with the other splits there


class Format(NamedTuple):
    """How to recognise and read one label format."""

    name: str  # the value of data.format
    suffixes: tuple[str, ...]  # the extensions of its label files
    signature: re.Pattern[str]  # matches near the start of a file that holds labels
    # Returns the folder's splits, or an empty list if the folder is not in this format.
    find_sources: Callable[[Folder, DataSection], list[SplitSource]]


def same_labels(first: ImageEntry, second: ImageEntry) -> bool:
    """Return whether two entries have the same classes, boxes and flags, in any order."""
    own, other = ({label._replace(shape=None) for label in entry.labels or ()} for entry in (first, second))
    return own == other


def missing_image(place: str, cause: str, config: DataSection) -> Problem:
    """Return the problem for an entry whose file is missing. It is fatal unless such entries are skipped."""
    if config.on_missing_image == "skip":
        return Problem(place, cause, "It was left out, because data.on_missing_image is skip.")
    action = "Add the missing file or correct its name, or set data.on_missing_image=skip to leave it out."
    return Problem(place, cause, action, fatal=True)


@contextmanager
def reporting(problems: list[Problem], place: str) -> Iterator[None]:
    """Add a fatal problem of `place` if the block meets a `BadFile` or an unexpected file structure."""
    try:
        yield
    except BadFile as error:
        problems.append(error.at(place))
    except JSONDecodeError as error:
        problems.append(Problem(place, f"malformed JSON ({error.msg})", EXPORT_AGAIN, fatal=True))
    except KeyError as error:
        problems.append(Problem(place, f"lacks the field {error}", EXPORT_AGAIN, fatal=True))
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        problems.append(Problem(place, f"has a value of the wrong form ({error})", EXPORT_AGAIN, fatal=True))
