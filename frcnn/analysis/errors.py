"""The score threshold that serves best, and the mistakes that remain at it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Objects, Record
from frcnn.evaluation.results import Result, overlaps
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
    records: Sequence[Record], results: Sequence[Result], classes: int, score: float
) -> tuple[dict[str, int], np.ndarray]:
    """At `score`: the false positives by kind, and the confusion matrix.

    Its rows are true classes and its columns detected ones. The last of each stands for nothing.
    """
    kinds: Counter[str] = Counter()
    confusion = np.zeros((classes + 1, classes + 1), int)
    for record, result in zip(records, results, strict=True):
        order = np.argsort(-result.scores, kind="stable")[: (result.scores >= score).sum()]
        kept, objects = result.subset(order), record.objects
        verdicts = judge(kept, objects)
        np.add.at(confusion, (kept.labels[verdicts.true], kept.labels[verdicts.true]), 1)
        missed = objects.scored.copy()
        missed[verdicts.object_index[verdicts.true]] = False

        false = ~verdicts.true & ~verdicts.ignored
        for label, box in zip(kept.labels[false], kept.boxes[false], strict=True):
            ious = overlaps(box[None], objects.boxes)[0]
            kinds[_kind(label, ious, objects)] += 1
            confused = ious * (missed & (objects.labels != label))
            if confused.max(initial=0) >= MATCH_IOU:
                missed[confused.argmax()] = False
                confusion[objects.labels[confused.argmax()], label] += 1
            else:
                confusion[classes, label] += 1
        np.add.at(confusion[:, classes], objects.labels[missed], 1)
    return {kind: kinds[kind] for kind in FALSE_KINDS}, confusion


def _kind(label: int, ious: np.ndarray, objects: Objects) -> str:
    own = ious[(objects.labels == label) & ~objects.crowd].max(initial=0)
    other = ious[(objects.labels != label) & ~objects.crowd].max(initial=0)
    tests = (own >= MATCH_IOU, other >= MATCH_IOU, own >= NEAR_IOU, other >= NEAR_IOU, True)
    return FALSE_KINDS[tests.index(True)]
