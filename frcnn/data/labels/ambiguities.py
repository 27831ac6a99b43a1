"""Checks on a dataset as a whole, for what no single file shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import read_text
from frcnn.data.discovery.find_format import labelled_entries
from frcnn.data.discovery.folder import Folder, fold, name, parent
from frcnn.data.discovery.pairing import Pairing, holds_masks
from frcnn.data.formats.entries import ImageEntry
from frcnn.data.formats.table import FORMATS, LABEL_SUFFIXES, holds_labels, kind_of
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Dataset, Record
from frcnn.utils.errors import UserError


def pairing_conflicts(entries: Sequence[ImageEntry]) -> Iterator[Problem]:
    """Each image has one set of labels, and each set of labels one image."""
    by_image: dict[str, ImageEntry] = {}
    by_source: dict[str, ImageEntry] = {}
    for entry in entries:
        if entry.image is None:
            continue
        if (other := by_image.setdefault(entry.image, entry)) is not entry:
            cause = f"labels {entry.image}, and so does {other.source}"
            yield Problem(
                entry.source, cause, "Move away the old labels, or add the missing image.", fatal=True
            )
        elif (other := by_source.setdefault(entry.source, entry)) is not entry:
            cause = f"could belong with {other.image} or {entry.image}"
            yield Problem(entry.source, cause, "Remove or rename one of the two.", fatal=True)


def borrowed_images(train: Iterable[ImageEntry], val: Iterable[ImageEntry]) -> Iterator[Problem]:
    """An image whose written folder is gone was found by its name, but that file is the other split's."""
    trained = {entry.image: entry.moved_from for entry in train if entry.image}
    for entry in val:
        if entry.image in trained and trained[entry.image] != entry.moved_from:
            gone = entry.moved_from or trained[entry.image]
            cause = f"would stand for two images, as the one in {gone} does not exist"
            yield Problem(str(entry.image), cause, "Add that folder, or correct the path.", fatal=True)


def missing_labels(
    entries: Sequence[ImageEntry], split: str, config: DataSection, is_training: bool
) -> Iterator[Problem]:
    """Images that look empty only because their labels were lost."""
    if config.on_unlabelled == "skip":
        entries = [entry for entry in entries if entry.labels is not None]
    unlabelled = [entry for entry in entries if entry.labels is None]
    if (
        not config.on_unlabelled
        and len(unlabelled) > len(entries) / 2
        and (is_training or unlabelled[0].normalised)
    ):
        cause = f"{len(unlabelled)} of the {len(entries)} images of '{split}' have no label file"
        action = (
            "Add the label files. Or set data.on_unlabelled=background if those images hold no objects, "
            "or data.on_unlabelled=skip to leave them out."
        )
        yield Problem(parent(unlabelled[0].source), cause, action, fatal=True)


def unread_labels(
    entries: Sequence[ImageEntry], folder: Folder, formats: str, config: DataSection
) -> Iterator[Problem]:
    """Images that look empty only because their labels are in none of the `formats` that were read."""
    empty = {
        entry.image
        for entry in entries
        if entry.image
        and (config.on_unlabelled != "skip" if entry.labels is None else not (entry.labels or config.format))
    }
    own = {entry.source.partition(", image ")[0] for entry in entries}
    others = [path for path in folder.files(*LABEL_SUFFIXES) if path not in own] if empty else []
    pairing, found, tried = Pairing(folder, others), {}, set(formats.split(" + "))
    for path in others:
        with suppress(BadFile, UserError):
            if images := folder.images_for(path):
                if (
                    not empty.isdisjoint(images)
                    and holds_labels(path)
                    and (image := pairing.image_of(path)) in empty
                ):
                    found[path] = str(image)
            elif (kind := kind_of(path) or "") in FORMATS and kind not in tried:
                tried.add(kind)
                for entry in labelled_entries(FORMATS[kind].find_sources(folder, config)):
                    if entry.image in empty and not all(label.crowd for label in entry.labels or ()):
                        found[entry.source] = str(entry.image)
            elif kind and kind not in FORMATS:
                words = set(re.split(r'[/\\"<>,\s]', read_text(path)))
                if named := [each for each in empty if name(each) in words]:
                    found[path] = min(named)
    for path, image in found.items():
        cause = f"holds labels that were not read, so {name(image)} would have none"
        yield Problem(
            path, cause, "Convert it to the format of the other labels, or move it away.", fatal=True
        )


def classes_of_crowds(records: Sequence[Record], classes: Sequence[str], folder: Folder) -> Iterator[Problem]:
    """CVAT and other tools mark each mask as a crowd. True crowds are a small part of their class."""
    labels = np.concatenate([np.zeros(0, int), *(record.objects.labels for record in records)])
    crowd = np.concatenate([np.zeros(0, bool), *(record.objects.crowd for record in records)])
    total, crowds = (np.bincount(each, minlength=len(classes)) for each in (labels, labels[crowd]))
    for label in np.flatnonzero(crowds > total / 2).tolist():
        cause = f"{crowds[label]} of the {total[label]} '{classes[label]}' objects have iscrowd=1"
        action = "Crowds are not learnt. Set data.on_crowd=object if each is one object, or else =ignore."
        yield Problem(folder.root, cause, action, fatal=True)


def unused_images(dataset: Dataset, folder: Folder) -> list[str]:
    """The images under the root that are in none of the splits read, and that no problem names."""
    known = {record.path for split in dataset.splits.values() for record in split.records}
    known |= {problem.file for problem in dataset.problems} | folder.prelabelled
    return [
        path for path in folder.images if path not in known and not holds_masks(folder.relative(parent(path)))
    ]


def ambiguities(dataset: Dataset, folder: Folder) -> Iterator[Problem]:
    """What is legal but may not be meant."""
    spellings = defaultdict(list)
    for class_name in dataset.classes:
        spellings[re.sub(r"[\s_-]+", "", fold(class_name))].append(class_name)
    for names in spellings.values():
        if len(names) > 1:
            cause = f"the classes {' and '.join(map(repr, names))} differ only in case or spacing"
            yield Problem(folder.root, cause, "Kept as separate classes. If they are one, set data.rename.")

    train, val = (dataset.splits[use].records if use in dataset.splits else [] for use in ("train", "val"))
    in_train, in_val = (
        {label for record in records for label in record.objects.labels.tolist()} for records in (train, val)
    )
    is_settled = not any(problem.fatal for problem in dataset.problems)  # those leave their own images out
    if is_settled and in_train and val and not in_val and not dataset.held_out:
        cause = (
            f"the validation split '{dataset.splits['val'].name}' has no objects, so every score would be 0"
        )
        yield Problem(folder.root, cause, "Add its labels, or name another split with data.val.", fatal=True)
    for label in sorted(in_val - in_train):
        cause = f"the class '{dataset.classes[label]}' is seen only in validation"
        yield Problem(folder.root, cause, "It cannot be learnt, and will score 0. Add training images of it.")

    if is_settled:
        action = (
            "Not used. data.train and data.val choose splits; data.on_unlabelled=background adds negatives."
        )
        for place, count in Counter(map(parent, unused_images(dataset, folder))).items():
            yield Problem(place, f"{count} of its images are in no split that was read", action)
