"""Matching the categories of a COCO results file to classes. Frameworks number them in several ways."""

import logging
from collections.abc import Sequence

import numpy as np

from frcnn.data.discovery.folder import fold
from frcnn.data.problems import BadFile
from frcnn.data.records import ImageId, Record, Split
from frcnn.evaluation.overlap import MATCH_IOU
from frcnn.evaluation.results import overlaps, spans
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
Category = tuple[ImageId, str]  # a `category_id` as written, and any `category_name`
NUMBERINGS = {
    "dataset": "the dataset's own ids",
    "plus1": "offset by 1: each is the dataset's id plus 1, as Ultralytics writes them",
    "minus1": "offset by 1: each is the dataset's id minus 1",
    "from0": "the classes' positions, counted from 0",
    "from1": "the classes' positions, counted from 1",
}
OFFSETS = {"dataset": 0, "plus1": 1, "minus1": -1}
UNKNOWN, DROPPED = -1, -2
OBJECTS_SAMPLED = 5000


def labels_of(
    categories: Sequence[Category],
    results: Sequence[Instances],
    split: Split,
    classes: Sequence[str],
    numbering: str | None,
) -> np.ndarray:
    """Return each category's index into `classes`, or a negative number if the category is not scored.

    Categories are matched by name if they have names, and otherwise by their ids as written. Another
    numbering is assumed only if some ids are not in the dataset. The labels of `results` index `categories`.
    """
    if numbering is not None and numbering not in NUMBERINGS:
        raise UserError(f"--category-ids must be one of {', '.join(NUMBERINGS)}, not '{numbering}'.")
    by_name = {fold(text): i for i, text in enumerate(classes)} | {text: i for i, text in enumerate(classes)}
    named = np.array([by_name.get(text, by_name.get(fold(text), -1)) for _, text in categories], np.int64)
    if numbering is None and all(text for _, text in categories) and (named >= 0).any():
        if unknown := [text for (_, text), label in zip(categories, named, strict=True) if label < 0]:
            log.warning(
                "These classes are not in the dataset, so their detections are not scored: %s",
                ", ".join(unknown),
            )
        return named

    readings = _readings([category for category, _ in categories], split)
    labels = readings[numbering or "dataset"]
    if numbering is None and (better := _better_numbering(readings, results, split.records)):
        if (labels != UNKNOWN).all():
            raise BadFile(
                f"most boxes have the wrong class, but would be right if the ids were {NUMBERINGS[better]}",
                f"If so, add --category-ids {better}. To use the ids as written, add --category-ids dataset.",
            )
        log.warning("Some category ids are not in the dataset. They are read as %s.", NUMBERINGS[better])
        labels = readings[better]
    if (labels == UNKNOWN).any():
        fitting = [f"--category-ids {key} if they are {NUMBERINGS[key]}" for key in _fitting(readings)]
        raise BadFile(
            f"category_id {categories[int((labels == UNKNOWN).argmax())][0]} is not in the dataset",
            f"Use the dataset's own ids{''.join(f', or add {hint}' for hint in fitting[:1])}.",
        )
    return labels


def _readings(written: Sequence[ImageId], split: Split) -> dict[str, np.ndarray]:
    """Return, for each possible numbering, the labels that the written ids would mean."""
    ids = np.array(split.category_ids, np.int64)
    positions = ids.argsort().argsort()
    readings = {}
    for key, numbers in zip(NUMBERINGS, (ids, ids + 1, ids - 1, positions, positions + 1), strict=True):
        labels = {number: label for label, number in enumerate(numbers.tolist())}
        if key in OFFSETS:
            labels |= {n + OFFSETS[key]: label if label >= 0 else DROPPED for n, label in split.other_ids}
        readings[key] = np.array([labels.get(category, UNKNOWN) for category in written], np.int64)
    return readings


def _fitting(readings: dict[str, np.ndarray]) -> list[str]:
    """Return the numberings under which every id means a class of the dataset."""
    return [key for key, labels in readings.items() if (labels != UNKNOWN).all()]


def _better_numbering(
    readings: dict[str, np.ndarray], results: Sequence[Instances], records: Sequence[Record]
) -> str | None:
    """Return a numbering that clearly fits the objects better than the ids as written, if there is one.

    It must give most objects the right class, and more than twice as many objects as the written ids do.
    """
    others = [key for key in _fitting(readings) if (readings[key] != readings["dataset"]).any()]
    if not others:
        return None
    said, gt = _best_on_each_object(results, records)
    right = {key: int((labels[said] == gt).sum()) for key, labels in readings.items()}
    best = max(others, key=lambda key: right[key])
    return best if right[best] > max(len(gt) / 2, 2 * right["dataset"]) else None


def _best_on_each_object(results: Sequence[Instances], records: Sequence[Record]) -> np.ndarray:
    """Return `[2, N]`: the best detection's label and the true label, for a sample of N detected objects."""
    stride = 1 + sum(len(record.objects.labels) for record in records) // OBJECTS_SAMPLED
    pairs = [np.zeros((2, 0), np.int64)]
    for result, record in zip(results[::stride], records[::stride], strict=True):
        boxes, labels = record.objects.boxes, record.objects.labels
        for span in spans(len(boxes), len(result.scores)) if len(result.scores) else ():
            covers = overlaps(boxes[span], result.boxes) >= MATCH_IOU
            best = np.where(covers, result.scores, -np.inf).argmax(axis=1)
            pairs.append(np.stack([result.labels[best], labels[span]])[:, covers.any(axis=1)])
    return np.concatenate(pairs, axis=1)
