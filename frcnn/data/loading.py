"""From a folder's label files to records."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import Data
from frcnn.data.ambiguities import borrowed_images, classes_of_crowds, missing_labels, pairing_conflicts
from frcnn.data.class_names import category_ids, find_classes
from frcnn.data.folder import Folder
from frcnn.data.formats.entries import Source
from frcnn.data.pixel_range import with_pixel_range
from frcnn.data.records import Dataset, Record, Split
from frcnn.data.repairs import make_record, with_one_label_frame
from frcnn.errors import UserError
from frcnn.progress import Progress


def open_folder(config: Data) -> Folder:
    if config.root is None:
        raise UserError("Say where the dataset is: add data.root=PATH to the command.")
    if config.root.is_file():
        raise UserError(f"data.root: {config.root} is a file. Give the dataset's folder, unpacked.")
    if not config.root.is_dir():
        raise UserError(f"data.root: the folder {config.root.absolute()} does not exist.")
    return Folder(config.root.resolve())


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
    chosen: Mapping[str, list[Source]],
    config: Config,
    progress: Progress,
    open_images: bool,
    known_classes: Sequence[str],
) -> Dataset:
    read = {use: [source.read() for source in sources] for use, sources in chosen.items()}
    in_use = [each for use in ("train", "val") for each in read.get(use, ())]
    unused = [each for use, group in read.items() if use not in ("train", "val") for each in group]
    classes, indices, problems = find_classes(in_use, unused, known_classes, folder.root)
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
        found += missing_labels(entries, name, folder, config.data, is_training="train" in chosen)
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
        splits[use] = Split(
            name, _with_unique_ids(records, folder), category_ids(len(classes), indices, group)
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
