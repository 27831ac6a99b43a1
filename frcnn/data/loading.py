"""From a folder's label files to records."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import Data
from frcnn.data.ambiguities import double_claims
from frcnn.data.folder import Folder
from frcnn.data.formats.entries import Reading, Source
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
    readings = {use: [source.read() for source in sources] for use, sources in chosen.items()}
    used = [reading for use in ("train", "val") for reading in readings.get(use, ())]
    every = [reading for group in readings.values() for reading in group]
    classes = list(dict.fromkeys([*known_classes, *_class_names(used), *_class_names(every)]))
    indices = {name: index for index, name in enumerate(classes)}

    splits, problems = {}, []
    seen: set[str] = set()
    for use, group in readings.items():
        entries = list({entry[:3]: entry for reading in group for entry in reading.entries}.values())
        found = [problem for reading in group for problem in reading.problems] + list(double_claims(entries))
        in_use = use in ("train", "val")
        if not in_use and entries and all(entry.source in seen for entry in entries):
            continue
        seen.update(entry.source for entry in entries)
        records = []
        for done, entry in enumerate(entries, start=1):
            if record := make_record(entry, indices, config.data, open_images, found):
                records.append(record)
            if done % 200 == 0 or done == len(entries):
                progress(f"Reading {use}", done, len(entries))
        # A fault in a split that is not used stops nothing.
        problems += found if in_use else [problem._replace(fatal=False) for problem in found]
        name = " + ".join(source.name for source in chosen[use])
        splits[use] = Split(name, _with_unique_ids(records, folder), _category_ids(classes, group))
    dataset = Dataset(format_name, classes, splits, False, list(dict.fromkeys(problems)))
    return with_pixel_range(with_one_label_frame(dataset), config.input)


def _class_names(readings: Sequence[Reading]) -> list[str]:
    """The declared classes in their order or, for VOC, the classes met, by name."""
    declared = [name for reading in readings for name in reading.categories]
    met = {label.name for reading in readings for entry in reading.entries for label in entry.labels or ()}
    return declared + sorted(met)


def _category_ids(classes: Sequence[str], readings: Sequence[Reading]) -> list[int]:
    """The declared ids. Classes without one are numbered on from the highest, or from 1."""
    ids = {name: category for reading in reversed(readings) for name, category in reading.categories.items()}
    undeclared = [name for name in classes if name not in ids]
    ids |= {name: index for index, name in enumerate(undeclared, start=max(ids.values(), default=0) + 1)}
    return [ids[name] for name in classes]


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
