"""Ranking the images to label next. Uncertain images come first, and look-alikes are moved down."""

import csv
import io
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.discovery.find_format import find_format, labelled_entries
from frcnn.data.images.decoding import read_header
from frcnn.data.labels.reading import open_folder
from frcnn.data.problems import BadFile
from frcnn.data.records import Record
from frcnn.data.splits.copies import copy_pairs
from frcnn.data.splits.look_alikes import look_alike_groups, look_alike_pairs
from frcnn.data.splits.signatures import COARSE, sign
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.stream import DetectedImage
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.history import find_history
from frcnn.weights.metadata import WeightsInfo


class RankedImage(NamedTuple):
    """A row of ranking.csv."""

    file: Path
    uncertainty: float
    detections: int  # how many reach the threshold
    note: str = ""  # why the image was moved down the ranking


class Candidate(NamedTuple):
    """What the ranking needs to know about an image. It is small, so that all images fit in memory."""

    row: RankedImage
    objects: Instances  # the boxes of the confident detections, in the place of labels
    signature: np.ndarray  # with one element


class _Decoded(NamedTuple):
    """A `PixelSource` for an image that is already in memory."""

    array: np.ndarray
    checksum: int = 0

    def pixels(self) -> np.ndarray:
        return self.array

    def values(self) -> np.ndarray:
        return self.array


def to_candidate(file: Path, image: DetectedImage, threshold: float) -> Candidate:
    """Describe an image for the ranking while its pixels are at hand, so that it is not decoded again."""
    pixels, found = image
    confident = found[found.scores >= threshold]
    objects = Instances.labelled(confident.boxes.astype(float), confident.labels)
    step = max(1, min(pixels.shape[:2]) // (8 * COARSE))
    small = cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    shrunk = objects.transformed(GeometricTransform(scale=(1 / step, 1 / step)))
    record = Record(str(file), file.as_posix(), len(small), small.shape[1], 1, shrunk, source=_Decoded(small))
    row = RankedImage(file, round(uncertainty(found.scores, threshold), 3), len(objects))
    return Candidate(row, objects, sign([record]))


def uncertainty(scores: np.ndarray, threshold: float) -> float:
    """Return the expected number of detections that `threshold` keeps or drops wrongly.

    Each score is read as the probability that its detection is right. The scores are first rescaled, so that
    a score equal to `threshold` means a probability of 0.5.
    """
    right, wrong = scores * (1 - threshold), (1 - scores) * threshold
    return float((np.minimum(right, wrong) / (right + wrong).clip(min=1e-12)).sum())


def by_uncertainty(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the images in order of falling uncertainty."""
    return sorted(candidates, key=lambda each: -each.row.uncertainty)


def rank_images(
    candidates: Sequence[Candidate],
    inputs: Sequence[Path],
    opened: Opened[AnyEngine],
    progress: Progress,
    corrected: Collection[Path] = (),
) -> list[RankedImage]:
    """Return the images in the order in which to label them.

    Images that look alike form a group. The most uncertain image of every group comes first, then the second
    of every group, and so on. Images that already have labels come last.

    Args:
        candidates: The images to rank.
        inputs: The files and folders that the user gave, which are searched for labels.
        opened: The model that made the detections.
        progress: Reports the search for look-alikes.
        corrected: More images that are known to have labels.
    """
    info, candidates = opened.info, by_uncertainty(candidates)
    rows, signatures = (
        [each.row for each in candidates],
        np.concatenate([each.signature for each in candidates]),
    )
    known = _labelled_files(inputs, info.config.data) | {file.resolve() for file in corrected}
    labelled = {index for index, row in enumerate(rows) if row.file.resolve() in known}
    history = find_history(info, progress=progress)
    seen = np.concatenate([history.trained, history.validation])
    # Only a signature of the file itself tells a copy of a training image from another shot of its scene.
    alike = np.unique(look_alike_pairs(signatures, seen)[:, 0]) if len(seen) else np.zeros(0, int)
    signatures[alike] = sign([_record(candidates[index], info) for index in alike], progress)
    labelled.update(copy_pairs(signatures, seen)[:, 0].tolist())

    place_in_group: dict[int, int] = {}
    notes = dict.fromkeys(labelled, "labelled")
    for group in look_alike_groups(signatures):
        first, *others = sorted(group, key=lambda index: (index not in labelled, index))
        place_in_group |= {index: place for place, index in enumerate(others, start=1)}
        notes |= {index: f"looks like {rows[first].file.name}" for index in others if index not in labelled}
    order = sorted(range(len(rows)), key=lambda index: (index in labelled, place_in_group.get(index, 0)))
    return [rows[index]._replace(note=notes.get(index, "")) for index in order]


def ranking_csv(ranking: Sequence[RankedImage]) -> str:
    """Return the text of ranking.csv."""
    writer = csv.DictWriter(text := io.StringIO(), ["rank", *RankedImage._fields])
    writer.writeheader()
    for rank, image in enumerate(ranking, start=1):
        writer.writerow({"rank": rank, **image._asdict(), "file": image.file.as_posix()})
    return text.getvalue()


def _record(candidate: Candidate, info: WeightsInfo) -> Record:
    """Return a record of the image's file."""
    file, objects = candidate.row.file, candidate.objects
    try:
        header = read_header(file.as_posix())
    except BadFile:  # the file was moved after it was read, so it matches no other image
        return Record(str(file), None, 1, 1, 1, objects)
    return Record(str(file), file.as_posix(), *header[:3], objects, info.config.input.fixed_range)


def _labelled_files(inputs: Sequence[Path], trained_on: DataSection) -> set[Path]:
    """Return the images that have labels in an input folder, beside it, or in the run's own dataset."""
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
