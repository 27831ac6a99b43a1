"""Which format a folder is in, and which of its splits train and validate."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from frcnn.config.schema import Data
from frcnn.data.folder import ROLES, Folder, fold
from frcnn.data.formats import coco, voc, yolo
from frcnn.data.formats.entries import Source
from frcnn.data.records import Record
from frcnn.errors import UserError, did_you_mean


class Choice(NamedTuple):
    train: list[Source]
    val: list[Source]  # empty when the dataset has no validation split
    unused: list[Source]


def find_format(folder: Folder, config: Data) -> tuple[str, list[Source]]:
    readers = {"voc": voc.find_sources, "coco": coco.find_sources, "yolo": yolo.find_sources}
    found = {
        key: sources
        for key, find in readers.items()
        if config.format in (None, key) and (sources := find(folder))
    }
    if not found:
        wanted = f"{config.format} " if config.format else ""
        raise UserError(
            f"No {wanted}annotations were found under {folder.root} ({len(folder.images)} images). Point "
            "data.root at a folder with VOC XML files, a COCO JSON file, or YOLO text files and their images."
        )
    asked = [*(config.train or ()), *(config.val or ())]
    fitting = {
        key: value for key, value in found.items() if all(_named(name, value, folder) for name in asked)
    }
    if len(fitting or found) > 1:
        choices = " or ".join(f"data.format={key}" for key in fitting or found)
        raise UserError(f"{folder.root} holds labels in more than one format. Choose with {choices}.")
    return next(iter((fitting or found).items()))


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
        if len(val) > 1 or (not val and len(train) != 1 and not config.train):
            raise _undecided(folder, sources, "val")
    return Choice(train, val, [source for source in free if source not in train + val])


def draw_holdout(records: Sequence[Record], share: float, seed: int) -> set[str]:
    """The ids of a seeded share of the images. The order of the files plays no part.

    Where it can be avoided, no class loses its last training image, and the share is not all background.
    """
    if len(records) < 2:
        raise UserError("One image cannot both train and validate. Add images, or name data.val.")
    count = min(max(1, round(share * len(records))), len(records) - 1)
    classes = {
        str(record.id): set(record.objects.labels[record.objects.scored].tolist()) for record in records
    }
    order = sorted(classes, key=lambda image: hashlib.sha256(ascii((seed, image)).encode()).digest())
    with_objects = [image for image in order if classes[image]]

    left = Counter(label for labels in classes.values() for label in labels)
    chosen: list[str] = []
    for image in order:
        if len(chosen) < count and all(left[label] > 1 for label in classes[image]):
            chosen.append(image)
            left.subtract(classes[image])
    if len(with_objects) > 1 and not any(classes[image] for image in chosen):
        spare = [image for image in with_objects if all(left[label] > 1 for label in classes[image])]
        chosen[-1:] = (spare or with_objects)[:1]
    return set(chosen or order[:1])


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
    raise UserError(
        f"data.{key}: {folder.root} {trouble} '{name}'. "
        f"Choose from {', '.join(names)}.{'' if found else did_you_mean(name, names)}"
    )


def _undecided(folder: Folder, sources: list[Source], key: str) -> UserError:
    names = ", ".join(source.name for source in sources if not source.on_request)
    return UserError(f"It is not clear which split of {folder.root} is meant. Set data.{key} from: {names}.")
