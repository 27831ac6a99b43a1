"""What is wrong with each detection, the score thresholds that serve best, and the errors left at them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps, ranked_by_class, spans
from frcnn.evaluation.thresholds import Threshold, best_by_f1
from frcnn.evaluation.thresholds import best_threshold as best_threshold
from frcnn.evaluation.voc import MATCH_IOU, judge
from frcnn.structures.instances import Instances

NEAR_IOU = 0.1
FALSE_KINDS = ("duplicate", "wrong_class", "loose_box", "wrong_class_and_box", "background")
TRUE, IGNORED = len(FALSE_KINDS), len(FALSE_KINDS) + 1  # the other kinds of detection
MIN_OBJECTS = 10  # a class with fewer is given the threshold of all classes


class Judged(NamedTuple):
    """A split's D detections and G objects, image after image. Verdicts hold at any score threshold."""

    image: np.ndarray  # [D] index into the records
    found: Instances  # [D]
    kinds: np.ndarray  # [D] an index into `FALSE_KINDS`, or `TRUE` or `IGNORED`
    target: np.ndarray  # [D] the object that it found or is nearest to; -1 on the background
    gt_image: np.ndarray  # [G]
    gt_boxes: np.ndarray  # [G, 4]
    gt_labels: np.ndarray  # [G]
    gt_scored: np.ndarray  # [G] whether it counts toward recall
    gt_scores: np.ndarray  # [G] of the detection that found it, or -1


def judge_split(records: Sequence[Record], results: Sequence[Instances]) -> Judged:
    rows, gt_rows, first = [], [], 0
    for image, (record, result) in enumerate(zip(records, results, strict=True)):
        objects, verdicts = record.objects, judge(result, record.objects)
        kinds = np.where(verdicts.true, TRUE, IGNORED).astype(np.int8)
        target = np.where(verdicts.true, verdicts.object_index, -1)
        false = np.flatnonzero(~verdicts.true & ~verdicts.ignored)
        for own in (false[span] for span in spans(len(false), len(objects.boxes))):
            kinds[own], target[own] = _kinds(result[own], objects)
        gt_scores = np.full(len(objects.boxes), -1.0)
        gt_scores[target[verdicts.true]] = result.scores[verdicts.true]
        rows.append((np.full(len(kinds), image), kinds, np.where(target < 0, -1, target + first)))
        gt_rows.append(
            (np.full(len(gt_scores), image), objects.boxes, objects.labels, objects.scored, gt_scores)
        )
        first += len(gt_scores)
    images, *rest = (
        np.concatenate(column) for table in (rows, gt_rows) for column in zip(*table, strict=True)
    )
    return Judged(images, Instances.concatenate(results), *rest)


def overall_threshold(judged: Judged) -> Threshold | None:
    counted = judged.kinds != IGNORED
    return best_by_f1(
        judged.found.scores[counted], judged.kinds[counted] == TRUE, int(judged.gt_scored.sum())
    )


def class_thresholds(judged: Judged, num_classes: int) -> list[Threshold]:
    """Each class's best by F1, to three decimals."""
    overall = overall_threshold(judged)
    usual = np.floor(overall.score * 1000) / 1000 if overall else 0.5
    scores = np.floor(judged.found.scores * 1000) / 1000
    counts = np.bincount(judged.gt_labels[judged.gt_scored], minlength=num_classes).tolist()
    thresholds = []
    for ranked, objects in zip(ranked_by_class([judged.found], num_classes), counts, strict=True):
        own = ranked[judged.kinds[ranked] != IGNORED]
        true = judged.kinds[own] == TRUE
        best = best_by_f1(scores[own], true, objects) if objects >= MIN_OBJECTS else None
        kept = true[scores[own] >= usual]
        thresholds.append(best or Threshold.from_counts(usual, kept.sum(), len(kept), objects))
    return thresholds


def count_errors(
    records: Sequence[Record], results: Sequence[Instances], num_classes: int, score: float
) -> tuple[dict[str, int], np.ndarray]:
    return errors_at(judge_split(records, results), num_classes, score)


def errors_at(judged: Judged, num_classes: int, score: float) -> tuple[dict[str, int], np.ndarray]:
    """At `score`: the false positives by kind, and the confusion matrix.

    Its rows are true classes and its columns detected ones. The last of each stands for nothing.
    """
    scores, labels, kinds = judged.found.scores, judged.found.labels, judged.kinds
    missed = judged.gt_scored & (judged.gt_scores < score)
    rows = np.where(kinds == TRUE, labels, -1)
    confused = np.flatnonzero((kinds == FALSE_KINDS.index("wrong_class")) & (scores >= score))
    confused = best_for_each_target(judged, confused[missed[judged.target[confused]]])
    rows[confused], missed[judged.target[confused]] = judged.gt_labels[judged.target[confused]], False

    confusion, kept = (
        np.zeros((num_classes + 1, num_classes + 1), int),
        (kinds != IGNORED) & (scores >= score),
    )
    np.add.at(confusion, (rows[kept], labels[kept]), 1)
    np.add.at(confusion[:, -1], judged.gt_labels[missed], 1)
    return {name: int((kinds[kept] == kind).sum()) for kind, name in enumerate(FALSE_KINDS)}, confusion


def best_for_each_target(judged: Judged, detections: np.ndarray) -> np.ndarray:
    ranked = detections[np.argsort(-judged.found.scores[detections], kind="stable")]
    return ranked[np.unique(judged.target[ranked], return_index=True)[1]]


def _kinds(false: Instances, objects: Instances) -> tuple[np.ndarray, np.ndarray]:
    """For false positives: indices into `FALSE_KINDS`, and the object that makes each one that kind."""
    ious = np.pad(overlaps(false.boxes, objects.boxes) * ~objects.crowd, ((0, 0), (0, 1)))
    of_others = ious * (false.labels[:, None] != np.append(objects.labels, -1))
    own, other = ious - of_others, of_others
    cases = [(own, MATCH_IOU), (other, MATCH_IOU), (own, NEAR_IOU), (other, NEAR_IOU)]
    tests = [each.max(axis=1) >= least for each, least in cases]
    kinds = np.select(tests, list(range(len(tests))), default=len(tests))
    return kinds, np.select(tests, [each.argmax(axis=1) for each, _ in cases], default=-1)
