"""Opening a dataset's folder, and reading its splits into checked records."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import DataSection
from frcnn.config.fields import Task
from frcnn.data.discovery.cache import unpacked
from frcnn.data.discovery.folder import Folder, common_folder, parent, walk
from frcnn.data.discovery.prelabels import settle_predictions
from frcnn.data.formats.entries import Annotations, ImageEntry, SplitSource
from frcnn.data.formats.split_lists import unwanted_lists
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.labels.ambiguities import (
    borrowed_images,
    classes_of_crowds,
    missing_labels,
    pairing_conflicts,
    unread_labels,
)
from frcnn.data.labels.class_names import apply_class_settings, category_ids, find_classes, other_ids
from frcnn.data.labels.combined import JobRecord, merge_copies, unshared_classes
from frcnn.data.labels.drawn import keep_objects, mostly_empty, skip_empty_images
from frcnn.data.labels.repairs import make_record, with_one_label_frame
from frcnn.data.labels.shapes import drop_box_only_copies, missing_shapes, task_hint
from frcnn.data.records import Dataset, Record, Split
from frcnn.utils.errors import UserError
from frcnn.utils.garbage import collector_paused
from frcnn.utils.progress import Progress

USES = ("train", "val")


def open_folder(config: DataSection, with_predictions: bool = True, task: Task = "boxes") -> Folder:
    """Return the files of `data.root`. Several roots become one folder that holds only their files.

    Without `with_predictions`, uncorrected pre-labels are hidden even in a folder that holds nothing else.
    The `task` chooses among VOC's split lists.
    """
    if not config.roots:
        raise UserError("No dataset was given. Add data.root=PATH to the command.")
    places = {}
    for root in config.roots:
        if root.is_file() and root.suffix.lower() != ".zip":
            raise UserError(f"data.root: {root} is a file. Give the dataset's folder, or a zip file.")
        if not root.exists():
            raise UserError(f"data.root: the folder {root.absolute()} does not exist.")
        places[(unpacked(root) if root.is_file() else root).resolve().as_posix()] = root.resolve()
    shared = common_folder(f"{place}/" for place in places)
    predicted: dict[str, bool] = {}
    folder = Folder(shared, dict.fromkeys(path for place in places for path in walk(place, predicted)))
    folder = settle_predictions(folder, predicted, places if with_predictions else ())
    folder = folder.without(unwanted_lists(folder, for_shapes=task != "boxes"))
    names = Counter(root.name for root in places.values())
    folder.roots = {
        root.name if names[root.name] == 1 else root.as_posix(): place for place, root in places.items()
    }
    return folder


@collector_paused()
def read_splits(
    folder: Folder,
    format_name: str,
    chosen: Mapping[str, list[SplitSource]],
    config: Config,
    progress: Progress,
    open_images: bool,
    known_classes: Sequence[str],
) -> Dataset:
    """Read and check the `chosen` splits. Faults are returned as the dataset's problems, and are not raised.

    Args:
        folder: The dataset's files.
        format_name: The formats that `find_format` found.
        chosen: The sources of each use. Any use but "train" and "val" is a split that is only audited.
        config: The settings.
        progress: Called as images are checked.
        open_images: Whether every image must exist, and has its header read.
        known_classes: A model's classes, which come first among the dataset's.
    """
    data, is_training = config.data, "train" in chosen
    read = {use: [source.read() for source in sources] for use, sources in chosen.items()}
    names = {use: " + ".join(source.name for source in sources) for use, sources in chosen.items()}
    in_use = [each for use in USES for each in read.get(use, ())]
    unused = [each for use, group in read.items() if use not in USES for each in group]
    problems = list(folder.notes)
    _drop_images_labelled_elsewhere(in_use + unused, folder, format_name)
    for group in read.values():
        drop_box_only_copies(group)
    for each in in_use + unused:
        if data.on_empty == "skip":
            skip_empty_images(each)
    for use in filter(read.__contains__, USES):
        problems += mostly_empty(_entries(read[use]), names[use], folder.root)
    for each in in_use + unused:
        keep_objects(each, config.task)
    # A model's settings may mention classes that the data it is scored on does not have.
    applied = apply_class_settings(in_use + unused, data, folder.root)
    problems += [problem for problem in applied if is_training or not problem.fatal]
    classes, indices, merged = find_classes(in_use, unused, known_classes, folder.root)
    problems += merged
    problems += borrowed_images(*(_entries(read.get(use, ())) for use in USES))

    splits = {}
    seen: set[str] = set()
    labelled_in_use: list[JobRecord] = []
    for use, group in read.items():
        entries = _entries(group)
        if use not in USES and entries and all(entry.source in seen for entry in entries):
            continue
        seen.update(entry.source for entry in entries)
        found = [problem for each in group for problem in each.problems]
        found += pairing_conflicts(entries)
        found += missing_labels(entries, names[use], data, is_training)
        found += unread_labels(entries, folder, format_name, data)
        labelled = []
        for done, entry in enumerate(entries, start=1):
            if record := make_record(entry, indices, config, open_images, found):
                labelled.append(JobRecord(entry.listed_in or f"{parent(entry.source)}/", record))
            if done % 200 == 0 or done == len(entries):
                progress(f"Reading {use}", done, len(entries))
        labelled = merge_copies(labelled, folder, found)
        records = [each.record for each in labelled]
        labelled_in_use += labelled if use in USES else []
        if use == "train" and data.on_crowd is None:
            found += classes_of_crowds(records, classes, folder)
        # A fault in a split that is not used does not stop training.
        problems += found if use in USES else [problem._replace(fatal=False) for problem in found]
        ids = category_ids(len(classes), indices, group)
        records = _with_unique_ids(records, folder)
        splits[use] = Split(names[use], records, ids, other_ids=other_ids(ids, indices, group))
    if is_training:
        problems += unshared_classes(labelled_in_use, classes, folder)
    if not any(problem.fatal for problem in problems):
        problems += missing_shapes(
            {use: splits[use] for use in USES if use in splits}, config.task, folder.root
        )
    hint = task_hint(_entries(in_use)) if config.task == "boxes" else ""
    dataset = Dataset(format_name, classes, splits, False, list(dict.fromkeys(problems)), hint=hint)
    return with_pixel_range(with_one_label_frame(dataset), config.input)


def _entries(group: Sequence[Annotations]) -> list[ImageEntry]:
    """Return the entries of several sources. An entry that two sources share is returned once."""
    return list(
        {(entry.id, entry.source, entry.image): entry for each in group for entry in each.entries}.values()
    )


def _drop_images_labelled_elsewhere(every: Sequence[Annotations], folder: Folder, format_name: str) -> None:
    """Remove the entries without a label file whose images have labels in another format, or pre-labels."""
    elsewhere = set(folder.prelabelled)
    if " + " in format_name:
        elsewhere |= {
            str(entry.image) for each in every for entry in each.entries if entry.labels is not None
        }
    for each in every:
        each.entries = [
            entry for entry in each.entries if entry.labels is not None or entry.image not in elsewhere
        ]


def _with_unique_ids(records: list[Record], folder: Folder) -> list[Record]:
    """Return the records, with their paths as ids where ids repeat, as for one file name in two folders."""
    counts = Counter(record.id for record in records)
    return [
        record
        if counts[record.id] == 1
        else replace(
            record, id=Path(folder.relative(record.path)).as_posix() if record.path else f"{record.id}#{i}"
        )
        for i, record in enumerate(records)
    ]
