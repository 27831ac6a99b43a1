"""Finding the score threshold that gives the best F1, with detections matched to objects at IoU 0.5."""

from typing import NamedTuple

import numpy as np

from frcnn.evaluation.voc import Outcomes

MIN_OBJECTS = 10  # a class with fewer objects uses the overall threshold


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


def best_threshold(judged: Outcomes) -> Threshold | None:
    """Return the threshold with the best F1 over all classes, or None if no detection is a true positive."""
    return best_by_f1(judged.scores, judged.true, int(judged.objects.sum()))


def class_thresholds(judged: Outcomes) -> list[Threshold]:
    """Return the threshold with the best F1 for each class, rounded down to three decimals."""
    overall, thresholds = best_threshold(judged), []
    usual = np.floor(overall.score * 1000) / 1000 if overall else 0.5
    for exact_scores, true, objects in judged.by_class():
        scores = np.floor(exact_scores * 1000) / 1000
        best = best_by_f1(scores, true, objects) if objects >= MIN_OBJECTS else None
        kept = true[scores >= usual]
        thresholds.append(best or Threshold.from_counts(usual, kept.sum(), len(kept), objects))
    return thresholds


def best_by_f1(scores: np.ndarray, true: np.ndarray, objects: int) -> Threshold | None:
    """Return the best threshold for detections with these `scores`, where `true` marks the true positives."""
    if not true.any():
        return None
    order = np.argsort(-scores)
    scores, found, kept = scores[order], true[order].cumsum(), np.arange(1, len(order) + 1)
    is_last_of_its_score = np.diff(scores, append=-1) < 0  # a threshold cannot separate equal scores
    best = (found / (kept + objects) * is_last_of_its_score).argmax()
    return Threshold.from_counts(scores[best], found[best], kept[best], objects)
