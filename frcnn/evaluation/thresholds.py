"""Finding the score threshold that gives the best F1, with detections matched to objects at IoU 0.5."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.voc import judge
from frcnn.structures.instances import Instances


class Threshold(NamedTuple):
    """The result of keeping the detections that score at least `score`."""

    score: float
    precision: float
    recall: float
    f1: float

    @classmethod
    def from_counts(cls, score: float, found: int, kept: int, objects: int) -> "Threshold":
        """Return the figures for `kept` detections, of which `found` are true positives."""
        shares = found / max(kept, 1), found / max(objects, 1), 2 * found / max(kept + objects, 1)
        return cls(*map(float, (score, *shares)))


def best_threshold(records: Sequence[Record], results: Sequence[Instances]) -> Threshold | None:
    """Return the threshold with the best F1 over all classes, or None if no detection is a true positive."""
    scores, true = [], []
    for record, result in zip(records, results, strict=True):
        verdicts = judge(result, record.objects)
        scores.append(result.scores[~verdicts.ignored])
        true.append(verdicts.true[~verdicts.ignored])
    objects = sum(int(record.objects.scored.sum()) for record in records)
    return best_by_f1(np.concatenate(scores), np.concatenate(true), objects)


def best_by_f1(scores: np.ndarray, true: np.ndarray, objects: int) -> Threshold | None:
    """Return the best threshold for detections with these `scores`, where `true` marks the true positives."""
    if not true.any():
        return None
    order = np.argsort(-scores)
    scores, found, kept = scores[order], true[order].cumsum(), np.arange(1, len(order) + 1)
    is_last_of_its_score = np.diff(scores, append=-1) < 0  # a threshold cannot separate equal scores
    best = (found / (kept + objects) * is_last_of_its_score).argmax()
    return Threshold.from_counts(scores[best], found[best], kept[best], objects)
