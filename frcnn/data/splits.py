"""Which format a folder is in, and which of its splits train and validate."""

from collections.abc import Collection
from typing import NamedTuple

from frcnn.config.data import Data
from frcnn.data.folder import Folder, fold
from frcnn.data.formats.entries import Format, Source
from frcnn.data.formats.table import FORMATS
from frcnn.data.roles import ROLES
from frcnn.errors import UserError, did_you_mean


class NoSuchSplit(UserError):
    """A name in `data.train` or `data.val` that is not one split of the folder."""


class Choice(NamedTuple):
    train: list[Source]
    val: list[Source]  # empty when the dataset has no validation split
    unused: list[Source]


def find_format(folder: Folder, config: Data) -> tuple[str, list[Source]]:
    formats = [each for each in FORMATS.values() if config.format in (None, each.name)]
    # A stray file, such as a data.yaml beside XML files, is no rival to files that hold labels.
    sure = [each for each in formats if any(map(each.holds_labels, folder.files(each.suffix)))]
    found = _sources(folder, sure) or _sources(folder, [each for each in formats if each not in sure])
    if not found:
        wanted = f"{config.format} " if config.format else ""
        raise UserError(
            f"No {wanted}annotations were found under {folder.root} ({len(folder.images)} images). Point "
            "data.root at a folder with VOC XML files, a COCO JSON file, or YOLO text files and their "
            "images. A tool's own format, such as CVAT's XML or the JSON of LabelMe or Label Studio, must "
            "be exported as one of those."
        )
    asked = [*(config.train or ()), *(config.val or ())]
    fitting = {
        key: value for key, value in found.items() if all(_named(name, value, folder) for name in asked)
    }
    if len(fitting or found) > 1:
        choices = " or ".join(f"data.format={key}" for key in fitting or found)
        raise UserError(f"{folder.root} holds labels in more than one format. Choose with {choices}.")
    return next(iter((fitting or found).items()))


def _sources(folder: Folder, formats: Collection[Format]) -> dict[str, list[Source]]:
    return {each.name: sources for each in formats if (sources := each.find_sources(folder))}


def choose_splits(folder: Folder, sources: list[Source], config: Data, need_train: bool) -> Choice:
    """Named splits are taken as named. The rest is found by role, or refused where that is ambiguous."""
    val = [_one_named(name, sources, folder, "val") for name in config.val or ()]
    if val and not need_train:
        return Choice([], val, [])
    train = [_one_named(name, sources, folder, "train") for name in config.train or ()]
    free = [source for source in sources if not source.on_request and source not in train + val]

    if not train:
        plain, whole = _with_role(free, "train"), _with_role(free, "trainval")
        validates_on_val = _with_role(val or free, "val")
        train = (plain or whole if validates_on_val else whole or plain) or _with_role(free, None)
        train = train or (free if len(free) == 1 else [])
        if len(train) != 1 and need_train:
            raise _undecided(folder, sources, "train")
    if not val:
        others = [source for source in free if source not in train]
        inside_train = _with_role(train, "trainval")
        val = ([] if inside_train else _with_role(others, "val")) or _with_role(others, "test")
        if not val and not config.train and _with_role(others, None):  # as when 'train' is a class's folder
            raise _undecided(folder, sources, "train")
        if len(val) > 1 or (not val and len(train) != 1 and not config.train):
            raise _undecided(folder, sources, "val")
    return Choice(train, val, [source for source in free if source not in train + val])


def _with_role(sources: Collection[Source], wanted: str | None) -> list[Source]:
    return [source for source in sources if source.role == wanted]


def _named(name: str, sources: list[Source], folder: Folder) -> list[Source]:
    wanted = fold(name).removeprefix("./").rstrip("/")
    wanted = wanted.removeprefix(f"{fold(folder.root)}/")
    ordinary = [source for source in sources if not source.on_request]
    for group in (ordinary, sources):
        if exact := [source for source in group if fold(source.name) == wanted]:
            return exact[:1]
        if aliased := [s for s in group if wanted in (fold(folder.relative(alias)) for alias in s.aliases)]:
            return aliased
    return _with_role(ordinary, ROLES[wanted]) if wanted in ROLES else []


def _one_named(name: str, sources: list[Source], folder: Folder, key: str) -> Source:
    found = _named(name, sources, folder)
    if len(found) == 1:
        return found[0]
    names = [source.name for source in found or sources if found or not source.on_request]
    trouble = "has more than one split called" if found else "has no split"
    raise NoSuchSplit(
        f"data.{key}: {folder.root} {trouble} '{name}'. "
        f"Choose from {', '.join(map(repr, names))}.{'' if found else did_you_mean(name, names)}"
    )


def _undecided(folder: Folder, sources: list[Source], key: str) -> UserError:
    names = ", ".join(
        f"'{source.name}'" for source in sources if not source.on_request or source.name == "all"
    )
    return UserError(f"It is not clear which split of {folder.root} is meant. Set data.{key} from: {names}.")
