"""From a folder's label files to records."""

import gc
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import DataSection
from frcnn.data.discovery.cache import unpacked
from frcnn.data.discovery.folder import Folder, walk
from frcnn.data.discovery.prelabels import settle_predictions
from frcnn.data.formats.entries import SplitSource
from frcnn.data.formats.shapes import keep_boxes
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.labels.ambiguities import (
    borrowed_images,
    classes_of_crowds,
    missing_labels,
    pairing_conflicts,
    unread_labels,
)
from frcnn.data.labels.class_names import category_ids, find_classes, other_ids, rename_classes
from frcnn.data.labels.repairs import make_record, with_one_label_frame
from frcnn.data.records import Dataset, Record, Split
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress


def open_folder(config: DataSection, with_predictions: bool = True) -> Folder:
    """Several roots become one folder, that holds only their files."""
    if not config.roots:
        raise UserError("Say where the dataset is: add data.root=PATH to the command.")
    places = {}
    for root in config.roots:
        if root.is_file() and root.suffix.lower() != ".zip":
            raise UserError(f"data.root: {root} is a file. Give the dataset's folder, unpacked, or a zip.")
        if not root.exists():
            raise UserError(f"data.root: the folder {root.absolute()} does not exist.")
        places[(unpacked(root) if root.is_file() else root).resolve().as_posix()] = root.resolve()
    shared = "/".join(os.path.commonprefix([place.split("/") for place in places]))  # noqa: RUF071
    predicted: dict[str, bool] = {}
    folder = Folder(shared, dict.fromkeys(path for place in places for path in walk(place, predicted)))
    folder = settle_predictions(folder, predicted, places if with_predictions else ())
    names = Counter(root.name for root in places.values())
    folder.roots = {
        root.name if names[root.name] == 1 else root.as_posix(): place for place, root in places.items()
    }
    return folder


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, and every collection would walk them all."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def read_splits(
    folder: Folder,
    format_name: str,
    chosen: Mapping[str, list[SplitSource]],
    config: Config,
    progress: Progress,
    open_images: bool,
    known_classes: Sequence[str],
) -> Dataset:
    read = {use: [source.read() for source in sources] for use, sources in chosen.items()}
    in_use = [each for use in ("train", "val") for each in read.get(use, ())]
    unused = [each for use, group in read.items() if use not in ("train", "val") for each in group]
    every = in_use + unused
    # An image without a label file may have its labels in another format, or be waiting for corrections.
    settled = {entry.image for each in every for entry in each.entries if entry.labels is not None}
    settled = folder.prelabelled | (settled if " + " in format_name else set())
    for each in every:
        each.entries = [
            entry for entry in each.entries if entry.labels is not None or entry.image not in settled
        ]
        keep_boxes(each)
    # A model's settings may name classes that the data it is scored on does not have.
    renamed = [
        each
        for each in rename_classes(every, config.data, folder.root)
        if "train" in chosen or not each.fatal
    ]
    classes, indices, problems = find_classes(in_use, unused, known_classes, folder.root)
    problems += folder.notes + renamed
    train, val = ([entry for each in read.get(use, ()) for entry in each.entries] for use in ("train", "val"))
    problems += borrowed_images(train, val)

    splits = {}
    seen: set[str] = set()
    for use, group in read.items():
        entries = list({entry[:3]: entry for each in group for entry in each.entries}.values())
        is_used = use in ("train", "val")
        if not is_used and entries and all(entry.source in seen for entry in entries):
            continue
        seen.update(entry.source for entry in entries)
        name = " + ".join(source.name for source in chosen[use])
        found = [problem for each in group for problem in each.problems]
        found += pairing_conflicts(entries)
        found += missing_labels(entries, name, config.data, is_training="train" in chosen)
        found += unread_labels(entries, folder, format_name, config.data)
        records = []
        for done, entry in enumerate(entries, start=1):
            if record := make_record(entry, indices, config.data, open_images, found):
                records.append(record)
            if done % 200 == 0 or done == len(entries):
                progress(f"Reading {use}", done, len(entries))
        if use == "train" and config.data.on_crowd is None:
            found += classes_of_crowds(records, classes, folder)
        # A fault in a split that is not used stops nothing.
        problems += found if is_used else [problem._replace(fatal=False) for problem in found]
        ids = category_ids(len(classes), indices, group)
        splits[use] = Split(
            name, _with_unique_ids(records, folder), ids, other_ids=other_ids(ids, indices, group)
        )
    dataset = Dataset(format_name, classes, splits, False, list(dict.fromkeys(problems)))
    return with_pixel_range(with_one_label_frame(dataset), config.input)


def _with_unique_ids(records: list[Record], folder: Folder) -> list[Record]:
    """Images that share an id, such as files of one name in two folders, are called by their paths."""
    counts = Counter(record.id for record in records)
    return [
        record
        if counts[record.id] == 1
        else replace(
            record, id=Path(folder.relative(record.path)).as_posix() if record.path else f"{record.id}#{i}"
        )
        for i, record in enumerate(records)
    ]
