"""Checks on a dataset as a whole, for what no single file shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from frcnn.data.folder import MASK_FOLDER, Folder, fold, name, parent
from frcnn.data.formats.entries import Entry
from frcnn.data.problems import Problem
from frcnn.data.records import Dataset


def double_claims(entries: Sequence[Entry]) -> Iterator[Problem]:
    """Each image has one set of labels, and each set of labels one image."""
    by_image: dict[str, Entry] = {}
    by_source: dict[str, Entry] = {}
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


def unused_images(dataset: Dataset, folder: Folder) -> list[str]:
    """The images under the root that are in none of the splits read, and that no problem names."""
    known = {record.path for split in dataset.splits.values() for record in split.records}
    known |= {problem.file for problem in dataset.problems}
    return [
        path for path in folder.images if path not in known and not MASK_FOLDER.search(name(parent(path)))
    ]


def ambiguities(dataset: Dataset, folder: Folder) -> Iterator[Problem]:
    """What is legal but may not be meant."""
    spellings = defaultdict(list)
    for class_name in dataset.classes:
        spellings[re.sub(r"[\s_-]+", "", fold(class_name))].append(class_name)
    for names in spellings.values():
        if len(names) > 1:
            cause = f"the classes {' and '.join(map(repr, names))} differ only in case or spacing"
            yield Problem(folder.root, cause, "Kept as separate classes. If they are one, rename them.")

    train, val = (dataset.splits[use].records if use in dataset.splits else [] for use in ("train", "val"))
    in_train, in_val = (
        {label for record in records for label in record.objects.labels.tolist()} for records in (train, val)
    )
    for label in sorted(in_val - in_train):
        cause = f"the class '{dataset.classes[label]}' is seen only in validation"
        yield Problem(folder.root, cause, "It cannot be learnt, and will score 0. Add training images of it.")
    if shared := {record.path for record in train} & {record.path for record in val} - {None}:
        cause = f"{len(shared)} validation images are training images too"
        yield Problem(folder.root, cause, "Kept, so the validation score will be too high.")

    if not any(problem.fatal for problem in dataset.problems):  # which leave their own images out
        action = (
            "Not used. data.train and data.val choose splits; data.on_unlabelled=background adds negatives."
        )
        for place, count in Counter(map(parent, unused_images(dataset, folder))).items():
            yield Problem(place, f"{count} of its images are in no split that was read", action)
