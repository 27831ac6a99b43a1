"""Sorting detections into kinds of error by the task's own overlap, and counting them at a threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.overlap import MATCH_IOU, box_ious, task_ious, task_of, task_pairs
from frcnn.evaluation.results import spans
from frcnn.evaluation.voc import Outcomes, judge
from frcnn.structures.instances import Instances

NEAR_IOU = 0.1  # a false positive that overlaps no object this much is on the background
FALSE_KINDS = ("duplicate", "wrong_class", "loose_box", "wrong_class_and_box", "background")
TRUE, IGNORED = len(FALSE_KINDS), len(FALSE_KINDS) + 1  # the other kinds of detection


class Judged(NamedTuple):
    """All D detections and G objects of a split, with matches that hold at any score threshold."""

    image: np.ndarray  # [D] index into the records
    found: Instances  # [D]
    kinds: np.ndarray  # [D] an index into `FALSE_KINDS`, or `TRUE` or `IGNORED`
    target: np.ndarray  # [D] the index of the object that it found or is nearest to; -1 on the background
    gt_image: np.ndarray  # [G] index into the records
    objects: Instances  # [G]
    gt_scores: np.ndarray  # [G] the score of the detection that found the object, or -1
    box_finder: np.ndarray  # [G] the index of the detection that finds the object as an upright box, or -1

    @property
    def gt_box_scores(self) -> np.ndarray:
        """As `gt_scores`, but matched by upright boxes. With masks or rotated boxes, the two can differ."""
        return np.append(self.found.scores, -1.0)[self.box_finder]

    def outcomes(self, num_classes: int) -> Outcomes:
        """Return what thresholds and precision-recall curves are computed from."""
        counted, labels = self.kinds != IGNORED, self.objects.labels[self.objects.scored]
        return Outcomes(
            scores=self.found.scores[counted],
            labels=self.found.labels[counted],
            true=self.kinds[counted] == TRUE,
            objects=np.bincount(labels, minlength=num_classes),
        )


def judge_split(records: Sequence[Record], results: Sequence[Instances]) -> Judged:
    """Match every detection to the objects of its image, and find the kind of each false positive."""
    kinds, targets, gt_scores, box_finders = zip(*map(_judge_image, records, results), strict=True)
    images = np.arange(len(records))
    detections, objects = [len(each) for each in results], [len(each.objects) for each in records]
    return Judged(
        image=images.repeat(detections),
        found=Instances.concatenate(results),
        kinds=np.concatenate(kinds),
        target=_joined_indices(targets, objects),
        gt_image=images.repeat(objects),
        objects=Instances.concatenate([record.objects for record in records]),
        gt_scores=np.concatenate(gt_scores),
        box_finder=_joined_indices(box_finders, detections),
    )


def best_wrong_class(judged: Judged) -> tuple[np.ndarray, np.ndarray]:
    """Return the class and the score `[G]` of each object's best detection as another class, or else -1."""
    best = best_for_each_target(judged, np.flatnonzero(judged.kinds == FALSE_KINDS.index("wrong_class")))
    labels, scores = np.full(len(judged.objects), -1), np.full(len(judged.objects), -1.0)
    labels[judged.target[best]], scores[judged.target[best]] = (
        judged.found.labels[best],
        judged.found.scores[best],
    )
    return labels, scores


def errors_at(judged: Judged, num_classes: int, score: float) -> tuple[dict[str, int], np.ndarray]:
    """Return the number of false positives of each kind, and the confusion matrix, at the threshold `score`.

    The matrix has a row for each true class and a column for each detected class. Its last row counts
    detections of no object, and its last column counts missed objects.
    """
    kept, labels = (judged.kinds != IGNORED) & (judged.found.scores >= score), judged.objects.labels
    wrong_labels, wrong_scores = best_wrong_class(judged)
    columns = np.select([judged.gt_scores >= score, wrong_scores >= score], [labels, wrong_labels], -1)
    confusion = np.zeros((num_classes + 1, num_classes + 1), int)
    np.add.at(confusion, (labels[judged.objects.scored], columns[judged.objects.scored]), 1)
    confusion[-1, :-1] = np.bincount(judged.found.labels[kept], minlength=num_classes) - confusion.sum(0)[:-1]
    return {name: int((judged.kinds[kept] == kind).sum()) for kind, name in enumerate(FALSE_KINDS)}, confusion


def best_for_each_target(judged: Judged, detections: np.ndarray) -> np.ndarray:
    """Return, from the indices `detections`, the one with the highest score on each object."""
    ranked = detections[np.argsort(-judged.found.scores[detections], kind="stable")]
    return ranked[np.unique(judged.target[ranked], return_index=True)[1]]


def _judge_image(record: Record, result: Instances) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return one image's `kinds`, `target`, `gt_scores` and `box_finder`, which index its own arrays."""
    objects = record.objects
    verdicts = judge(result, objects, task_pairs(result, record))
    kinds = np.where(verdicts.true, TRUE, IGNORED).astype(np.int8)
    target = np.where(verdicts.true, verdicts.object_index, -1)
    false = np.flatnonzero(~verdicts.true & ~verdicts.ignored)
    for own in (false[span] for span in spans(len(false), len(objects))):
        kinds[own], target[own] = _kinds(result[own], record)

    gt_scores, box_finder = np.full(len(objects), -1.0), np.full(len(objects), -1)
    gt_scores[target[verdicts.true]] = result.scores[verdicts.true]
    by_box = verdicts if task_of([result]) == "boxes" else judge(result, objects)
    box_finder[by_box.object_index[by_box.true]] = np.flatnonzero(by_box.true)
    return kinds, target, gt_scores, box_finder


def _joined_indices(indices: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    """Return each image's indices, shifted so that they index the joined arrays. An index of -1 stays."""
    starts = np.cumsum([0, *lengths[:-1]])
    return np.concatenate(
        [np.where(own < 0, -1, own + start) for own, start in zip(indices, starts, strict=True)]
    )


def _kinds(false: Instances, record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return each false positive's index into `FALSE_KINDS`, and the object that it is on or near.

    A detection whose upright box covers an object is near that object, however poor its mask or its angle.
    """
    objects = record.objects
    ious = np.maximum(task_ious(false, record), NEAR_IOU * (box_ious(false, objects) >= MATCH_IOU))
    ious = np.pad(ious * ~objects.crowd, ((0, 0), (0, 1)))
    of_others = ious * (false.labels[:, None] != np.append(objects.labels, -1))
    own, other = ious - of_others, of_others
    cases = [(own, MATCH_IOU), (other, MATCH_IOU), (own, NEAR_IOU), (other, NEAR_IOU)]
    tests = [each.max(axis=1) >= least for each, least in cases]
    kinds = np.select(tests, list(range(len(tests))), default=len(tests))
    return kinds, np.select(tests, [each.argmax(axis=1) for each, _ in cases], default=-1)
