"""Which class each category of a COCO results file means. Frameworks number them in several ways."""

import logging
from collections.abc import Sequence

import numpy as np

from frcnn.data.discovery.folder import fold
from frcnn.data.problems import BadFile
from frcnn.data.records import ImageId, Record, Split
from frcnn.evaluation.results import overlaps, spans
from frcnn.evaluation.voc import MATCH_IOU
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
Category = tuple[ImageId, str]  # a `category_id` as written, and any `category_name`
NUMBERINGS = {
    "dataset": "the dataset's own",
    "plus1": "offset by 1: each is the dataset's plus 1, as Ultralytics counts classes from 1",
    "minus1": "offset by 1: each is the dataset's minus 1",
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
    """Each category's index into `classes`, negative to leave it out. Results' labels index `categories`.

    Names come first, then ids as written. Another numbering is taken only where those cannot be meant.
    """
    if numbering is not None and numbering not in NUMBERINGS:
        raise UserError(f"--category-ids is one of {', '.join(NUMBERINGS)}, and not '{numbering}'.")
    by_name = {fold(text): i for i, text in enumerate(classes)} | {text: i for i, text in enumerate(classes)}
    named = np.array([by_name.get(text, by_name.get(fold(text), -1)) for _, text in categories], np.int64)
    if numbering is None and all(text for _, text in categories) and (named >= 0).any():
        if unknown := [text for (_, text), label in zip(categories, named, strict=True) if label < 0]:
            log.warning("The data has no such classes, so these are not scored: %s", ", ".join(unknown))
        return named

    readings = _readings([category for category, _ in categories], split)
    labels = readings[numbering or "dataset"]
    if numbering is None and (better := _better_numbering(readings, results, split.records)):
        if (labels != UNKNOWN).all():
            raise BadFile(
                f"most boxes lie on objects of another class, and fit if the ids are {NUMBERINGS[better]}",
                f"Add --category-ids {better} if they are, or --category-ids dataset to score as written.",
            )
        log.warning("Some category ids are not the dataset's. They are read as %s.", NUMBERINGS[better])
        labels = readings[better]
    if (labels == UNKNOWN).any():
        fitting = [f"--category-ids {key} if they are {NUMBERINGS[key]}" for key in _fitting(readings)]
        raise BadFile(
            f"category_id {categories[int((labels == UNKNOWN).argmax())][0]} is not in the dataset",
            f"Use the dataset's own ids{''.join(f', or add {hint}' for hint in fitting[:1])}.",
        )
    return labels


def _readings(written: Sequence[ImageId], split: Split) -> dict[str, np.ndarray]:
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
    return [key for key, labels in readings.items() if (labels != UNKNOWN).all()]


def _better_numbering(
    readings: dict[str, np.ndarray], results: Sequence[Instances], records: Sequence[Record]
) -> str | None:
    """One by which most objects are named rightly, and over twice as many as by the ids as written."""
    others = [key for key in _fitting(readings) if (readings[key] != readings["dataset"]).any()]
    if not others:
        return None
    said, gt = _best_on_each_object(results, records)
    right = {key: int((labels[said] == gt).sum()) for key, labels in readings.items()}
    best = max(others, key=lambda key: right[key])
    return best if right[best] > max(len(gt) / 2, 2 * right["dataset"]) else None


def _best_on_each_object(results: Sequence[Instances], records: Sequence[Record]) -> np.ndarray:
    """`[2, N]`: for a sample of the covered objects, the best detection's label and the object's."""
    stride = 1 + sum(len(record.objects.labels) for record in records) // OBJECTS_SAMPLED
    pairs = [np.zeros((2, 0), np.int64)]
    for result, record in zip(results[::stride], records[::stride], strict=True):
        boxes, labels = record.objects.boxes, record.objects.labels
        for span in spans(len(boxes), len(result.scores)) if len(result.scores) else ():
            covers = overlaps(boxes[span], result.boxes) >= MATCH_IOU
            best = np.where(covers, result.scores, -np.inf).argmax(axis=1)
            pairs.append(np.stack([result.labels[best], labels[span]])[:, covers.any(axis=1)])
    return np.concatenate(pairs, axis=1)
