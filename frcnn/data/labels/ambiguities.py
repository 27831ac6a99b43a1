"""Checks on a dataset as a whole, for faults that no single file shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import read_text
from frcnn.data.discovery.find_format import labelled_entries
from frcnn.data.discovery.folder import Folder, fold, name, parent, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.discovery.search import RENAME_ONE, holds_masks
from frcnn.data.formats.entries import ImageEntry
from frcnn.data.formats.table import FORMATS, LABEL_SUFFIXES, holds_labels, kind_of
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Dataset, Record
from frcnn.utils.errors import UserError
from frcnn.utils.shell import command_line

# Class names for regions in which the objects were not labelled, such as VisDrone's "ignored regions".
IGNORE_CLASS = re.compile(
    r"ignor(e|ed)(region|area|zone|box)?s?|(regions?|areas?)toignore|do(not|nt)care(region|area)?s?"
)


def pairing_conflicts(entries: Sequence[ImageEntry]) -> Iterator[Problem]:
    """Yield a problem where two label files have the same image, or one label file has two images."""
    by_image: dict[str, ImageEntry] = {}
    by_source: dict[str, ImageEntry] = {}
    for entry in entries:
        if entry.image is None:
            continue
        if (other := by_image.setdefault(entry.image, entry)) is not entry:
            cause = f"labels {entry.image}, and so does {other.source}"
            yield Problem(
                entry.source,
                cause,
                "Move the old labels out of the dataset, or add the missing image.",
                fatal=True,
            )
        elif (other := by_source.setdefault(entry.source, entry)) is not entry:
            cause = f"could belong with {other.image} or {entry.image}"
            yield Problem(entry.source, cause, RENAME_ONE, fatal=True)


def borrowed_images(train: Iterable[ImageEntry], val: Iterable[ImageEntry]) -> Iterator[Problem]:
    """Yield a problem for each file that is used in one split, and replaces a missing image in the other."""
    trained = {entry.image: entry.moved_from for entry in train if entry.image}
    for entry in val:
        if entry.image in trained and trained[entry.image] != entry.moved_from:
            gone = entry.moved_from or trained[entry.image]
            cause = f"would be used for two different images, because the one in {gone} does not exist"
            yield Problem(str(entry.image), cause, "Add that folder, or correct the path.", fatal=True)


def missing_labels(
    entries: Sequence[ImageEntry], split: str, config: DataSection, is_training: bool
) -> Iterator[Problem]:
    """Yield a problem if most images of a split have no label file, as the files were then probably lost."""
    if config.on_unlabelled:
        return
    entries = [entry for entry in entries if entry.image]
    unlabelled = [entry for entry in entries if entry.labels is None]
    # Scoring leaves unlabelled images out, except in YOLO, which would score them as background.
    if len(unlabelled) > len(entries) / 2 and (is_training or unlabelled[0].normalised):
        cause = f"{len(unlabelled)} of the {len(entries)} images of '{split}' have no label file"
        action = (
            "Add the label files. Or set data.on_unlabelled=background if those images hold no objects, "
            "or data.on_unlabelled=skip to leave them out."
        )
        yield Problem(parent(unlabelled[0].source), cause, action, fatal=True)


def unread_labels(
    entries: Sequence[ImageEntry], folder: Folder, formats: str, config: DataSection
) -> Iterator[Problem]:
    """Yield a problem for each image that would have no objects, although an unread file labels it."""
    empty = {
        entry.image
        for entry in entries
        if entry.image
        and (config.on_unlabelled != "skip" if entry.labels is None else not (entry.labels or config.format))
    }
    own = {entry.listed_in or entry.source for entry in entries}
    others = [path for path in folder.files(*LABEL_SUFFIXES) if path not in own] if empty else []
    if not others:
        return
    empty_stems = {fold(stem(image)) for image in empty}
    pairing, found, tried = Pairing(folder, others), {}, set(formats.split(" + "))
    for path in others:
        with suppress(BadFile, UserError):
            if folder.images_for(path):
                if (
                    folder.image_stem_for(path) in empty_stems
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
            path,
            cause,
            "Convert it to the format of the other labels, or move it out of the dataset.",
            fatal=True,
        )


def classes_of_crowds(records: Sequence[Record], classes: Sequence[str], folder: Folder) -> Iterator[Problem]:
    """Yield a problem for each class whose objects are mostly crowds.

    CVAT and other tools mark every mask as a crowd. True crowds are only a small part of their class.
    """
    labels = np.concatenate([np.zeros(0, int), *(record.objects.labels for record in records)])
    crowd = np.concatenate([np.zeros(0, bool), *(record.objects.crowd for record in records)])
    total, crowds = (np.bincount(each, minlength=len(classes)) for each in (labels, labels[crowd]))
    for label in np.flatnonzero(crowds > total / 2).tolist():
        cause = f"{crowds[label]} of the {total[label]} '{classes[label]}' objects have iscrowd=1"
        action = (
            "Crowds are not learnt. Set data.on_crowd=object if each is a single object, "
            "and otherwise data.on_crowd=ignore."
        )
        yield Problem(folder.root, cause, action, fatal=True)


def unused_images(dataset: Dataset, folder: Folder) -> list[str]:
    """Return the images under the root that are in no split, and that no problem reports."""
    known = {record.path for split in dataset.splits.values() for record in split.records}
    known |= {problem.file for problem in dataset.problems} | folder.prelabelled | folder.mask_files
    return [
        path for path in folder.images if path not in known and not holds_masks(folder.relative(parent(path)))
    ]


def ambiguities(dataset: Dataset, folder: Folder) -> Iterator[Problem]:
    """Yield the problems of a dataset that is valid, but may not be what the user meant."""
    spellings = defaultdict(list)
    for class_name in dataset.classes:
        spellings[re.sub(r"[\s_-]+", "", fold(class_name))].append(class_name)
    for names in spellings.values():
        if len(names) > 1:
            cause = f"the classes {' and '.join(map(repr, names))} differ only in case or spacing"
            yield Problem(folder.root, cause, "They are separate classes. To merge them, set data.rename.")

    train, val = (dataset.splits[use].records if use in dataset.splits else [] for use in ("train", "val"))
    in_train, in_val = (
        {label for record in records for label in record.objects.labels.tolist()} for records in (train, val)
    )
    for label in sorted(in_train | in_val):
        if IGNORE_CLASS.fullmatch(re.sub(r"[\W_]", "", fold(class_name := dataset.classes[label]))):
            setting = command_line([f"data.ignore=[{class_name}]"])
            action = f"It is learnt like any other class. If it marks regions to ignore, add {setting}"
            yield Problem(folder.root, f"has a class called '{class_name}'", action)
    # A fatal problem leaves its images out, so the checks that count images would mislead.
    is_settled = not any(problem.fatal for problem in dataset.problems)
    if is_settled and in_train and val and not in_val and not dataset.held_out:
        cause = (
            f"the validation split '{dataset.splits['val'].name}' has no objects, so every score would be 0"
        )
        yield Problem(
            folder.root, cause, "Add its labels, or choose another split with data.val.", fatal=True
        )
    for label in sorted(in_val - in_train):
        cause = f"the class '{dataset.classes[label]}' is seen only in validation"
        yield Problem(folder.root, cause, "It cannot be learnt, and will score 0. Add training images of it.")

    if is_settled:
        action = (
            "They are not used. If they belong to another split, such as test, data.train or data.val can "
            "choose it. If they hold no objects, set data.on_unlabelled=background to train on them."
        )
        for place, count in Counter(map(parent, unused_images(dataset, folder))).items():
            yield Problem(place, f"{count} of its images are in no split that was read", action)
