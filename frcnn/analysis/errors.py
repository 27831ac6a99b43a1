"""The score threshold that serves best, and the errors that remain at it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Objects, Record
from frcnn.evaluation.results import Result, overlaps, spans
from frcnn.evaluation.voc import MATCH_IOU, judge

NEAR_IOU = 0.1
FALSE_KINDS = ("duplicate", "wrong_class", "loose_box", "wrong_class_and_box", "background")


class Threshold(NamedTuple):
    score: float
    precision: float
    recall: float
    f1: float


def best_threshold(records: Sequence[Record], results: Sequence[Result]) -> Threshold | None:
    """The lowest score to keep for the best F1 over all classes. None when nothing was found."""
    verdicts = [judge(result, record.objects) for record, result in zip(records, results, strict=True)]
    scores = np.concatenate([r.scores[~v.ignored] for r, v in zip(results, verdicts, strict=True)])
    true = np.concatenate([verdict.true[~verdict.ignored] for verdict in verdicts])
    if not true.any():
        return None
    order = np.argsort(-scores)
    scores, found, kept = scores[order], true[order].cumsum(), np.arange(1, len(order) + 1)
    objects = sum(int(record.objects.scored.sum()) for record in records)
    f1 = 2 * found / (kept + objects)
    best = (f1 * (np.diff(scores, append=-1) < 0)).argmax()  # a threshold cannot part equal scores
    return Threshold(*map(float, (scores[best], found[best] / kept[best], found[best] / objects, f1[best])))


def count_errors(
    records: Sequence[Record], results: Sequence[Result], num_classes: int, score: float
) -> tuple[dict[str, int], np.ndarray]:
    """At `score`: the false positives by kind, and the confusion matrix.

    Its rows are true classes and its columns detected ones. The last of each stands for nothing.
    """
    kinds = np.zeros(len(FALSE_KINDS), int)
    confusion = np.zeros((num_classes + 1, num_classes + 1), int)
    for record, result in zip(records, results, strict=True):
        order = np.argsort(-result.scores, kind="stable")[: (result.scores >= score).sum()]
        kept, objects = result.subset(order), record.objects
        verdicts = judge(kept, objects)
        np.add.at(confusion, (kept.labels[verdicts.true], kept.labels[verdicts.true]), 1)
        missed = objects.scored.copy()
        missed[verdicts.object_index[verdicts.true]] = False

        false = np.flatnonzero(~verdicts.true & ~verdicts.ignored)
        for own in (false[span] for span in spans(len(false), len(objects.boxes))):
            ious = overlaps(kept.boxes[own], objects.boxes) * ~objects.crowd
            of_others = ious * (kept.labels[own, None] != objects.labels)
            np.add.at(kinds, _kinds(ious - of_others, of_others), 1)
            np.add.at(confusion, (_confused_with(of_others, objects, missed), kept.labels[own]), 1)
        np.add.at(confusion[:, -1], objects.labels[missed], 1)
    return dict(zip(FALSE_KINDS, kinds.tolist(), strict=True)), confusion


def _kinds(of_own_class: np.ndarray, of_others: np.ndarray) -> np.ndarray:
    """Indices into `FALSE_KINDS`, from the false positives' IoUs with the objects."""
    own, other = of_own_class.max(axis=1, initial=0), of_others.max(axis=1, initial=0)
    tests = [own >= MATCH_IOU, other >= MATCH_IOU, own >= NEAR_IOU, other >= NEAR_IOU]
    return np.select(tests, list(range(len(tests))), default=len(tests))


def _confused_with(of_others: np.ndarray, objects: Objects, missed: np.ndarray) -> np.ndarray:
    """The class of the missed object that each false positive covers, or -1. Takes those out of `missed`."""
    labels = np.full(len(of_others), -1)
    for row in np.flatnonzero((of_others * missed >= MATCH_IOU).any(axis=1)):
        ious = of_others[row] * missed
        if ious.max() >= MATCH_IOU:
            labels[row], missed[ious.argmax()] = objects.labels[ious.argmax()], False
    return labels
