"""PASCAL VOC's average precision, by the devkit's rules.

In shapes, D is the number of an image's detections.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.overlap import MATCH_IOU, Pairs, box_pairs, task_pairs
from frcnn.evaluation.results import ranked_labels, shares_inside
from frcnn.structures.instances import Instances


class Verdicts(NamedTuple):
    """How an image's detections count. A detection that is neither true nor ignored is a false positive."""

    true: np.ndarray  # [D]
    ignored: np.ndarray  # [D] on a difficult object, or in a crowd or an ignored region
    object_index: np.ndarray  # [D] the object that a true detection found


class Curve(NamedTuple):
    """One class's precision and recall after each of its detections, in order of falling score."""

    objects: int
    precision: np.ndarray
    recall: np.ndarray

    def ap_11_point(self) -> float:
        """Return AP by the rule of VOC 2007: the mean of the best precision at 11 levels of recall."""
        return float(np.mean([self.precision[self.recall >= i / 10].max(initial=0) for i in range(11)]))

    def ap_area(self) -> float:
        """Return AP by the rule of VOC 2010 and later: the area under the precision envelope."""
        return float(np.sum(np.diff(self.recall, prepend=0) * self.envelope()))

    def envelope(self) -> np.ndarray:
        """Return, for each point of the curve, the best precision at that recall or a higher recall."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]


class Outcomes(NamedTuple):
    """All detections of a split that are not ignored, each judged as a true or a false positive."""

    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D]
    true: np.ndarray  # [D]
    objects: np.ndarray  # the number of scored objects of each class

    def by_class(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield each class's `scores` and `true`, by falling score, and its number of objects."""
        ranked = ranked_labels(self.labels, self.scores, len(self.objects))
        for own, objects in zip(ranked, self.objects.tolist(), strict=True):
            yield self.scores[own], self.true[own], objects

    def curves(self) -> list[Curve]:
        """Return the precision-recall curve of each class."""
        counts = ((true.cumsum(), objects) for _, true, objects in self.by_class())
        return [Curve(n, found / np.arange(1, len(found) + 1), found / max(n, 1)) for found, n in counts]


def judge(result: Instances, objects: Instances, pairs: Pairs | None = None) -> Verdicts:
    """Match one image's detections to its objects, at IoU 0.5. The default `pairs` are those of the boxes.

    Each detection is compared with the object of its class that it overlaps most. It is a false positive
    if a detection with a higher score has already found that object.
    """
    pairs = box_pairs(result, objects) if pairs is None else pairs
    true, excused, on_difficult = np.zeros((3, len(result)), bool)
    if len(objects.ignore_boxes):
        excused = shares_inside(result.boxes, objects.ignore_boxes).max(axis=1) >= MATCH_IOU
    in_crowd = objects.crowd[pairs.target]
    excused[pairs.detection[in_crowd]] = True

    pairs = pairs.select(~in_crowd)
    pairs = pairs.select(np.lexsort((pairs.target, -pairs.iou)))
    hits, first = np.unique(pairs.detection, return_index=True)
    nearest = np.zeros(len(result), int)
    nearest[hits] = pairs.target[first]
    on_difficult[hits] = objects.difficult[nearest[hits]]

    contenders = hits[~on_difficult[hits]]
    contenders = contenders[np.argsort(-result.scores[contenders], kind="stable")]
    true[contenders[np.unique(nearest[contenders], return_index=True)[1]]] = True
    return Verdicts(true, on_difficult | (excused & ~true), nearest)


def outcomes(
    records: Sequence[Record],
    results: Sequence[Instances],
    num_classes: int,
    pairs: Sequence[Pairs] | None = None,
) -> Outcomes:
    """Judge the detections of every image. The default `pairs` are those of the task's own overlap."""
    pairs = pairs or list(map(task_pairs, results, records))
    verdicts = list(map(judge, results, [record.objects for record in records], pairs))
    counted = ~np.concatenate([each.ignored for each in verdicts])
    gt_labels = np.concatenate([record.objects.labels[record.objects.scored] for record in records])
    return Outcomes(
        scores=np.concatenate([result.scores for result in results])[counted],
        labels=np.concatenate([result.labels for result in results])[counted],
        true=np.concatenate([each.true for each in verdicts])[counted],
        objects=np.bincount(gt_labels, minlength=num_classes),
    )


def curves(records: Sequence[Record], results: Sequence[Instances], num_classes: int) -> list[Curve]:
    """Return the precision-recall curve of each class, by the task's own overlap."""
    return outcomes(records, results, num_classes).curves()
