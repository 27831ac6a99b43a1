"""Validating on a share of the training images, and knowing those images again."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from frcnn.data.files import checksum
from frcnn.data.folder import name
from frcnn.data.records import Record, Split
from frcnn.errors import UserError

HeldOut = Mapping[str, tuple[str, int]]  # by image id, the file's name and checksum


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


def divide(split: Split, ids: Collection[str]) -> dict[str, Split]:
    train = [record for record in split.records if str(record.id) not in ids]
    val = [record for record in split.records if str(record.id) in ids]
    return {"train": split._replace(records=train), "val": Split("holdout", val, split.category_ids)}


def remember(records: Sequence[Record]) -> HeldOut:
    return {str(record.id): (name(record.path), checksum(record.path)) for record in records if record.path}


def recognise(records: Sequence[Record], held_out: HeldOut) -> set[str]:
    """The ids that the remembered images have now. Ids alone would not do: every export counts from 0."""
    files = {tuple(file) for file in held_out.values()}
    names = {file_name for file_name, _ in held_out.values()}

    def is_held_out(record: Record) -> bool:
        if record.path is None:
            return str(record.id) in held_out
        return name(record.path) in names and (name(record.path), checksum(record.path)) in files

    return {str(record.id) for record in records if is_held_out(record)}
