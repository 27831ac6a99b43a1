"""Sorting detections into kinds of error, choosing score thresholds, and counting the errors at them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps, ranked_by_class, spans
from frcnn.evaluation.thresholds import Threshold, best_by_f1
from frcnn.evaluation.voc import MATCH_IOU, judge
from frcnn.structures.instances import Instances

NEAR_IOU = 0.1  # a false positive that overlaps no object this much is on the background
FALSE_KINDS = ("duplicate", "wrong_class", "loose_box", "wrong_class_and_box", "background")
TRUE, IGNORED = len(FALSE_KINDS), len(FALSE_KINDS) + 1  # the other kinds of detection
MIN_OBJECTS = 10  # a class with fewer objects uses the overall threshold


class Judged(NamedTuple):
    """All D detections and G objects of a split, with matches that hold at any score threshold."""

    image: np.ndarray  # [D] index into the records
    found: Instances  # [D]
    kinds: np.ndarray  # [D] an index into `FALSE_KINDS`, or `TRUE` or `IGNORED`
    target: np.ndarray  # [D] the index of the object that it found or is nearest to; -1 on the background
    gt_image: np.ndarray  # [G] index into the records
    objects: Instances  # [G]
    gt_scores: np.ndarray  # [G] the score of the detection that found the object, or -1


def judge_split(records: Sequence[Record], results: Sequence[Instances]) -> Judged:
    """Match every detection to the objects of its image, and find the kind of each false positive."""
    all_kinds, targets, all_gt_scores, first = [], [], [], 0
    for record, result in zip(records, results, strict=True):
        objects, verdicts = record.objects, judge(result, record.objects)
        kinds = np.where(verdicts.true, TRUE, IGNORED).astype(np.int8)
        target = np.where(verdicts.true, verdicts.object_index, -1)
        false = np.flatnonzero(~verdicts.true & ~verdicts.ignored)
        for own in (false[span] for span in spans(len(false), len(objects))):
            kinds[own], target[own] = _kinds(result[own], objects)
        gt_scores = np.full(len(objects), -1.0)
        gt_scores[target[verdicts.true]] = result.scores[verdicts.true]
        all_kinds.append(kinds)
        targets.append(np.where(target < 0, -1, target + first))
        all_gt_scores.append(gt_scores)
        first += len(objects)
    images = np.arange(len(records))
    return Judged(
        image=images.repeat([len(result) for result in results]),
        found=Instances.concatenate(results),
        kinds=np.concatenate(all_kinds),
        target=np.concatenate(targets),
        gt_image=images.repeat([len(record.objects) for record in records]),
        objects=Instances.concatenate([record.objects for record in records]),
        gt_scores=np.concatenate(all_gt_scores),
    )


def overall_threshold(judged: Judged) -> Threshold | None:
    """Return the threshold with the best F1 over all classes, or None if no detection is a true positive."""
    counted = judged.kinds != IGNORED
    return best_by_f1(
        judged.found.scores[counted], judged.kinds[counted] == TRUE, int(judged.objects.scored.sum())
    )


def class_thresholds(judged: Judged, num_classes: int) -> list[Threshold]:
    """Return the threshold with the best F1 for each class, rounded down to three decimals."""
    overall = overall_threshold(judged)
    usual = np.floor(overall.score * 1000) / 1000 if overall else 0.5
    scores = np.floor(judged.found.scores * 1000) / 1000
    counts = np.bincount(judged.objects.labels[judged.objects.scored], minlength=num_classes).tolist()
    thresholds = []
    for ranked, objects in zip(ranked_by_class([judged.found], num_classes), counts, strict=True):
        own = ranked[judged.kinds[ranked] != IGNORED]
        true = judged.kinds[own] == TRUE
        best = best_by_f1(scores[own], true, objects) if objects >= MIN_OBJECTS else None
        kept = true[scores[own] >= usual]
        thresholds.append(best or Threshold.from_counts(usual, kept.sum(), len(kept), objects))
    return thresholds


def errors_at(judged: Judged, num_classes: int, score: float) -> tuple[dict[str, int], np.ndarray]:
    """Return the number of false positives of each kind, and the confusion matrix, at the threshold `score`.

    The matrix has a row for each true class and a column for each detected class. Its last row counts
    detections of no object, and its last column counts missed objects.
    """
    scores, labels, kinds = judged.found.scores, judged.found.labels, judged.kinds
    missed = judged.objects.scored & (judged.gt_scores < score)
    rows = np.where(kinds == TRUE, labels, -1)
    confused = np.flatnonzero((kinds == FALSE_KINDS.index("wrong_class")) & (scores >= score))
    confused = best_for_each_target(judged, confused[missed[judged.target[confused]]])
    rows[confused], missed[judged.target[confused]] = judged.objects.labels[judged.target[confused]], False

    confusion, kept = (
        np.zeros((num_classes + 1, num_classes + 1), int),
        (kinds != IGNORED) & (scores >= score),
    )
    np.add.at(confusion, (rows[kept], labels[kept]), 1)
    np.add.at(confusion[:, -1], judged.objects.labels[missed], 1)
    return {name: int((kinds[kept] == kind).sum()) for kind, name in enumerate(FALSE_KINDS)}, confusion


def best_for_each_target(judged: Judged, detections: np.ndarray) -> np.ndarray:
    """Return, from the indices `detections`, the one with the highest score on each object."""
    ranked = detections[np.argsort(-judged.found.scores[detections], kind="stable")]
    return ranked[np.unique(judged.target[ranked], return_index=True)[1]]


def _kinds(false: Instances, objects: Instances) -> tuple[np.ndarray, np.ndarray]:
    """Return each false positive's index into `FALSE_KINDS`, and the object that it is on or near."""
    ious = np.pad(overlaps(false.boxes, objects.boxes) * ~objects.crowd, ((0, 0), (0, 1)))
    of_others = ious * (false.labels[:, None] != np.append(objects.labels, -1))
    own, other = ious - of_others, of_others
    cases = [(own, MATCH_IOU), (other, MATCH_IOU), (own, NEAR_IOU), (other, NEAR_IOU)]
    tests = [each.max(axis=1) >= least for each, least in cases]
    kinds = np.select(tests, list(range(len(tests))), default=len(tests))
    return kinds, np.select(tests, [each.argmax(axis=1) for each, _ in cases], default=-1)
