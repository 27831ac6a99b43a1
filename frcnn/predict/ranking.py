"""Which images to label next: those that the model is least sure of, and no two that look the same."""

import csv
import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.discovery.find_format import find_format, labelled_entries
from frcnn.data.images.decoding import read_header
from frcnn.data.labels.reading import open_folder
from frcnn.data.problems import BadFile
from frcnn.data.records import Record
from frcnn.data.splits.duplicates import Images, groups, matches
from frcnn.data.splits.signatures import sign
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.file import WeightsInfo

USUAL_THRESHOLD = 0.5  # for weights that record none


class Ranked(NamedTuple):
    file: Path
    uncertainty: float
    detections: int
    note: str  # why it comes later than its uncertainty says


def uncertainty(scores: np.ndarray, threshold: float) -> float:
    """The number of detections expected on the wrong side of the threshold, were one at it right by half."""
    right, wrong = scores * (1 - threshold), (1 - scores) * threshold
    return float((np.minimum(right, wrong) / (right + wrong).clip(min=1e-12)).sum())


def rank_images(
    results: Mapping[Path, Instances],
    inputs: Sequence[Path],
    info: WeightsInfo,
    progress: Progress,
    corrected: Collection[Path] = (),
) -> list[Ranked]:
    """First the most uncertain of each group of look-alikes, then each one's second. The labelled last."""
    files, threshold = list(results), info.threshold or USUAL_THRESHOLD
    doubts = [uncertainty(results[file].scores, threshold) for file in files]
    records = [_record(file, results[file][results[file].scores >= threshold], info) for file in files]
    images = Images(records, sign(records, progress))
    known = _labelled_files(inputs, info.config.data) | {file.resolve() for file in corrected}
    labelled = {index for index, file in enumerate(files) if file.resolve() in known}
    labelled |= matches(images, np.concatenate([info.history.trained, info.history.held_out])).keys()

    # Unsure boxes differ between two frames of one scene, so look-alikes are told by their pixels alone.
    images.signatures["objects"] = images.signatures["boxes"] = 0
    turns: dict[int, int] = {}
    notes = dict.fromkeys(labelled, "labelled")
    for group in groups(images._replace(records=[replace(each, objects=NO_OBJECTS) for each in records])):
        group.sort(key=lambda index: (index not in labelled, -doubts[index]))
        turns |= {index: turn for turn, index in enumerate(group)}
        notes |= {index: f"looks like {files[group[0]].name}" for index in group[1:] if index not in labelled}
    order = sorted(turns, key=lambda index: (index in labelled, turns[index], -doubts[index]))
    return [
        Ranked(files[i], round(doubts[i], 3), len(records[i].objects.boxes), notes.get(i, "")) for i in order
    ]


def ranking_csv(ranking: Sequence[Ranked]) -> str:
    rows = [(rank, *each) for rank, each in enumerate(ranking, start=1)]
    csv.writer(text := io.StringIO()).writerows([("rank", *Ranked._fields), *rows])
    return text.getvalue()


def _record(file: Path, found: Instances, info: WeightsInfo) -> Record:
    """With its detections as objects, which the comparison with labelled images looks at."""
    objects = Instances.labelled(found.boxes.astype(float), found.labels)
    scale = info.config.input.pixel_range
    try:
        header = read_header(file.as_posix())
    except BadFile:  # it was moved meanwhile, and matches nothing
        return Record(str(file), None, 1, 1, 1, objects)
    return Record(
        str(file), file.as_posix(), *header[:3], objects, scale if isinstance(scale, tuple) else None
    )


def _labelled_files(inputs: Sequence[Path], trained_on: DataSection) -> set[Path]:
    """The images that have labels in an input folder, beside it, or in the run's own dataset."""
    folders = {path.resolve() for path in inputs if path.is_dir()}
    beside = ("labels", "annotations", "Annotations")
    roots = {
        each.parent if any((each.parent / name).is_dir() for name in beside) else each for each in folders
    }
    datasets = [DataSection(root=root) for root in roots - set(trained_on.roots)]
    if any(path.resolve().is_relative_to(root) for path in inputs for root in trained_on.roots):
        datasets.append(trained_on)
    files: set[Path] = set()
    for data in datasets:
        with suppress(UserError):
            _, sources = find_format(open_folder(data, with_predictions=False), data)
            files |= {Path(str(entry.image)).resolve() for entry in labelled_entries(sources)}
    return files
