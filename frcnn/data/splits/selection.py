"""Choosing which of a dataset's splits are used for training and for validation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder, fold, parent, stem
from frcnn.data.discovery.roles import ROLES, roles
from frcnn.data.formats.entries import SplitSource
from frcnn.data.formats.table import LABEL_SUFFIXES, PACKED
from frcnn.data.problems import Problem
from frcnn.utils.errors import UserError, did_you_mean

HOLDOUT = "holdout"  # as data.val, this asks for a holdout even if the dataset has a validation split
MAX_NAMES_SHOWN = 20


class NoSuchSplit(UserError):
    """A name in `data.train` or `data.val` matches no split of the dataset, or more than one."""


class SelectedSplits(NamedTuple):
    train: list[SplitSource]
    val: list[SplitSource]  # empty when a holdout is to be drawn
    unused: list[SplitSource]


def choose_splits(
    folder: Folder, sources: list[SplitSource], config: DataSection, need_train: bool
) -> SelectedSplits:
    """Return the splits that `data.train` and `data.val` give, or else those that are named for each use.

    Without `need_train`, as for scoring, a dataset does not have to have a training split.
    """
    by_origin = defaultdict(list)
    for source in sources:
        by_origin[source.origin].append(source)
    wants_holdout = config.val == (HOLDOUT,) and not splits_named(HOLDOUT, sources, folder)
    train_names, val_names = config.train or (), () if wants_holdout else config.val or ()
    if len(by_origin) > 1:
        return _choose_in_several(folder, by_origin, train_names, val_names, need_train, wants_holdout)
    choice = _choose(folder, sources, train_names, val_names, need_train, wants_holdout)
    if need_train and not config.train and choice.train[0].role in ("val", "test"):
        _check_that_no_training_split_was_lost(folder, choice.train[0])
    return choice


def _choose(
    folder: Folder,
    sources: list[SplitSource],
    train_names: Sequence[str] = (),
    val_names: Sequence[str] = (),
    need_train: bool = True,
    wants_holdout: bool = False,
) -> SelectedSplits:
    """Choose the splits of one dataset. Ask the user if more than one split could be meant."""
    val = [source for name in val_names for source in _required(name, sources, folder, "val")]
    if val and not need_train:
        return SelectedSplits([], val, [])
    train = [source for name in train_names for source in _required(name, sources, folder, "train")]
    free = _ordinary_except(sources, train + val)

    if not train:
        plain, whole = _with_role(free, "train"), _with_role(free, "trainval")
        validates_on_val = not wants_holdout and _with_role(val or free, "val")
        train = (plain or whole if validates_on_val else whole or plain) or _with_role(free, None)
        train = train or (free if len(free) == 1 else [])
        if len(train) != 1 and (need_train or wants_holdout):
            raise _undecided(folder, sources, "train")
    if not val and not wants_holdout:
        others = _ordinary_except(free, train)
        val_is_trained_on = _with_role(train, "trainval")
        val = ([] if val_is_trained_on else _with_role(others, "val")) or _with_role(others, "test")
        if not val and not train_names and _with_role(others, None):  # 'train' may be the folder of a class
            raise _undecided(folder, sources, "train")
        if len(val) > 1 or (not val and len(train) != 1 and not train_names):
            raise _undecided(folder, sources, "val")
    return SelectedSplits(train, val, _ordinary_except(free, train + val))


def _choose_in_several(
    folder: Folder,
    by_origin: Mapping[str, list[SplitSource]],
    train_names: Sequence[str],
    val_names: Sequence[str],
    need_train: bool,
    wants_holdout: bool,
) -> SelectedSplits:
    """Choose the splits of several datasets. Each dataset adds its own training and validation splits."""
    sources = [source for own in by_origin.values() for source in own]
    val = [each for name in val_names for each in _required_in_several(name, by_origin, folder, "val")]
    train = [each for name in train_names for each in _required_in_several(name, by_origin, folder, "train")]
    by_role: dict[str | None, list[SplitSource]] = defaultdict(list)
    origin_roles = roles(by_origin)
    for origin, own in by_origin.items() if not (train and val) else ():
        choice = _choose(folder, own, need_train=not train_names, wants_holdout=wants_holdout)
        # A dataset with a single split validates the others if it, or its split, is called val or test.
        whole = None if choice.val or not choice.train else origin_roles[origin] or choice.train[0].role
        by_role[whole if whole in ("val", "test") else "train"] += choice.train
        by_role["val"] += choice.val
    train = train or _ordinary_except(by_role["train"], val)
    val = val or ([] if wants_holdout else _ordinary_except(by_role["val"] or by_role["test"], train))
    if not train and (need_train or not val):
        raise _undecided(folder, sources, "train")
    return SelectedSplits(*map(_with_origins, (train, val, _ordinary_except(sources, train + val))))


def _check_that_no_training_split_was_lost(folder: Folder, only: SplitSource) -> None:
    """Stop if the only split is for validation or testing, although a file is named for training."""
    files = folder.files(*LABEL_SUFFIXES, *PACKED)
    named = roles([only.name, *map(stem, files)])
    lost = [path for path in files if named[stem(path)] in ("train", "trainval")]
    lost += [parent(path) for path in folder.images + files if folder.role_of(path) in ("train", "trainval")]
    if lost:
        raise UserError(
            f"{lost[0]} is named like the training split, but no training labels could be read. "
            f"Restore them, or set data.train={only.name} to train on the split '{only.name}'."
        )
    cause = f"has no training split, only the split '{only.name}'"
    folder.notes.append(Problem(folder.root, cause, "That split is used for training."))


def splits_named(name: str, sources: list[SplitSource], folder: Folder) -> list[SplitSource]:
    """Return the splits that have `name` as their name, or else as an alias, a role or a subfolder."""
    wanted = _as_key(name, folder)
    ordinary = _ordinary_except(sources, ())
    for group in (ordinary, sources):
        if exact := [source for source in group if fold(source.name) == wanted]:
            return exact[:1]
        if aliased := [s for s in group if wanted in (fold(folder.relative(alias)) for alias in s.aliases)]:
            return aliased
    by_role = _with_role(ordinary, ROLES[wanted]) if wanted in ROLES else []
    return by_role or [source for source in ordinary if wanted in map(fold, source.subfolders)]


def _required(name: str, sources: list[SplitSource], folder: Folder, key: str) -> list[SplitSource]:
    """Return the one split called `name`, or all splits in the subfolder `name`, for `data.<key>`."""
    found, wanted = splits_named(name, sources, folder), _as_key(name, folder)
    if len(found) == 1 or (found and all(wanted in map(fold, source.subfolders) for source in found)):
        return found
    names = _names(found) if found else _choices(sources)
    trouble = "has more than one split called" if found else "has no split called"
    raise NoSuchSplit(
        f"data.{key}: {folder.root} {trouble} '{name}'. "
        f"Choose from {_listing(names)}.{'' if found else did_you_mean(name, names)}"
    )


def _required_in_several(
    name: str, by_origin: Mapping[str, list[SplitSource]], folder: Folder, key: str
) -> list[SplitSource]:
    """Return the splits that `name` means.

    `day` means a whole dataset, `day/valid` one split of that dataset, and `valid` that split of every
    dataset.
    """
    wanted, path = _as_key(name, folder), Path(name).resolve().as_posix()
    for origin, own in by_origin.items():
        if wanted in (fold(origin), fold(origin).removesuffix(".zip")) or path == folder.roots.get(origin):
            choice = _choose(folder, own)
            return choice.train + choice.val
        if wanted.startswith(f"{fold(origin)}/"):
            return _required(wanted.removeprefix(f"{fold(origin)}/"), own, folder, key)
    having = [own for own in by_origin.values() if splits_named(name, own, folder)]
    everything = _with_origins(source for own in by_origin.values() for source in own)
    return [source for own in having or [everything] for source in _required(name, own, folder, key)]


def _as_key(name: str, folder: Folder) -> str:
    return fold(name).removeprefix("./").rstrip("/").removeprefix(f"{fold(folder.root)}/")


def _with_role(sources: Collection[SplitSource], wanted: str | None) -> list[SplitSource]:
    return [source for source in sources if source.role == wanted]


def _ordinary_except(sources: Iterable[SplitSource], taken: Iterable[SplitSource]) -> list[SplitSource]:
    """Return the splits that are used by default, except for the `taken` ones."""
    excluded = set(taken)
    return [source for source in sources if not source.on_request and source not in excluded]


def _with_origins(sources: Iterable[SplitSource]) -> list[SplitSource]:
    """Return the splits with their dataset's name before their own."""
    return [
        source._replace(name=f"{source.origin}/{source.name}".lstrip("/"), origin="") for source in sources
    ]


def _names(sources: Iterable[SplitSource]) -> list[str]:
    return list(dict.fromkeys(source.name for source in _with_origins(sources)))


def _choices(sources: list[SplitSource]) -> list[str]:
    """Return the names to offer to the user: the default splits, and 'all' if the format has it."""
    names = _names(source for source in sources if not source.on_request or source.name == "all")
    has_all = "all" in names or any("all" in source.subfolders for source in sources)
    return [name for name in names if name != "all"] + ["all"] * has_all


def _listing(names: Sequence[str]) -> str:
    shown = names if len(names) <= MAX_NAMES_SHOWN else [*names[: MAX_NAMES_SHOWN - 1], names[-1]]
    hidden = len(names) - len(shown)
    return ", ".join(map(repr, shown)) + (f" and {hidden} more" if hidden else "")


def _undecided(folder: Folder, sources: list[SplitSource], key: str) -> UserError:
    use = "train" if key == "train" else "validate"
    return UserError(
        f"It is not clear which split of {folder.root} to {use} on. Set data.{key} from: "
        f"{_listing(_choices(sources))}. "
        f"To validate on a share of the training images, set data.val={HOLDOUT}."
    )
