"""Which of a dataset's splits train and validate."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder, fold
from frcnn.data.discovery.roles import ROLES, roles
from frcnn.data.formats.entries import SplitSource
from frcnn.utils.errors import UserError, did_you_mean


class NoSuchSplit(UserError):
    """A name in `data.train` or `data.val` that is not one split of the folder."""


class SelectedSplits(NamedTuple):
    train: list[SplitSource]
    val: list[SplitSource]  # empty when the dataset has no validation split
    unused: list[SplitSource]


def choose_splits(
    folder: Folder, sources: list[SplitSource], config: DataSection, need_train: bool
) -> SelectedSplits:
    """Of several datasets, each gives its own training and validation splits."""
    by_origin = defaultdict(list)
    for source in sources:
        by_origin[source.origin].append(source)
    if len(by_origin) == 1:
        return _choose(folder, sources, config, need_train)

    val = [each for name in config.val or () for each in _named_in_any(name, by_origin, folder, "val")]
    train = [each for name in config.train or () for each in _named_in_any(name, by_origin, folder, "train")]
    by_role: dict[str | None, list[SplitSource]] = defaultdict(list)
    origin_roles = roles(by_origin)
    for origin, own in by_origin.items() if not (train and val) else ():
        choice = _choose(folder, own, DataSection(), not config.train)
        # A dataset of one split may be the others' validation split, by its own name or its folder's.
        whole = None if choice.val or not choice.train else origin_roles[origin] or choice.train[0].role
        by_role[whole if whole in ("val", "test") else "train"] += choice.train
        by_role["val"] += choice.val
    train = train or [source for source in by_role["train"] if source not in val]
    val = val or [source for source in by_role["val"] or by_role["test"] if source not in train]
    if not train and (need_train or not val):
        raise _undecided(folder, sources, "train")
    unused = [source for source in sources if not source.on_request and source not in train + val]
    return SelectedSplits(*map(_with_origins, (train, val, unused)))


def _with_origins(sources: list[SplitSource]) -> list[SplitSource]:
    return [source._replace(name=f"{source.origin}/{source.name}".lstrip("/")) for source in sources]


def _named_in_any(
    name: str, by_origin: dict[str, list[SplitSource]], folder: Folder, key: str
) -> list[SplitSource]:
    """`day` is a whole dataset, `day/valid` a split of it, and `valid` that split of each."""
    wanted = fold(name).removeprefix("./").rstrip("/")
    for origin, own in by_origin.items():
        if wanted in (fold(origin), fold(origin).removesuffix(".zip")) or (
            Path(name).resolve().as_posix() == folder.roots.get(origin)
        ):
            choice = _choose(folder, own, DataSection(), need_train=True)
            return choice.train + choice.val
        if wanted.startswith(f"{fold(origin)}/"):
            return [_one_named(wanted.removeprefix(f"{fold(origin)}/"), own, folder, key)]
    found = [
        _one_named(name, own, folder, key) for own in by_origin.values() if splits_named(name, own, folder)
    ]
    return found or [
        _one_named(name, _with_origins([s for own in by_origin.values() for s in own]), folder, key)
    ]


def _choose(
    folder: Folder, sources: list[SplitSource], config: DataSection, need_train: bool
) -> SelectedSplits:
    """Named splits are taken as named. The rest is found by role, or refused where that is ambiguous."""
    val = [_one_named(name, sources, folder, "val") for name in config.val or ()]
    if val and not need_train:
        return SelectedSplits([], val, [])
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
    return SelectedSplits(train, val, [source for source in free if source not in train + val])


def _with_role(sources: Collection[SplitSource], wanted: str | None) -> list[SplitSource]:
    return [source for source in sources if source.role == wanted]


def splits_named(name: str, sources: list[SplitSource], folder: Folder) -> list[SplitSource]:
    wanted = fold(name).removeprefix("./").rstrip("/")
    wanted = wanted.removeprefix(f"{fold(folder.root)}/")
    ordinary = [source for source in sources if not source.on_request]
    for group in (ordinary, sources):
        if exact := [source for source in group if fold(source.name) == wanted]:
            return exact[:1]
        if aliased := [s for s in group if wanted in (fold(folder.relative(alias)) for alias in s.aliases)]:
            return aliased
    return _with_role(ordinary, ROLES[wanted]) if wanted in ROLES else []


def _one_named(name: str, sources: list[SplitSource], folder: Folder, key: str) -> SplitSource:
    found = splits_named(name, sources, folder)
    if len(found) == 1:
        return found[0]
    names = [source.name for source in found or sources if found or not source.on_request]
    trouble = "has more than one split called" if found else "has no split"
    raise NoSuchSplit(
        f"data.{key}: {folder.root} {trouble} '{name}'. "
        f"Choose from {', '.join(map(repr, names))}.{'' if found else did_you_mean(name, names)}"
    )


def _undecided(folder: Folder, sources: list[SplitSource], key: str) -> UserError:
    names = ", ".join(
        f"'{source.origin}/{source.name}'".replace("'/", "'")
        for source in sources
        if not source.on_request or source.name == "all"
    )
    return UserError(f"It is not clear which split of {folder.root} is meant. Set data.{key} from: {names}.")
