"""PASCAL VOC's average precision, by the devkit's rules.

In shapes, D is the number of an image's detections.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps, ranked_by_class, shares_inside, spans
from frcnn.structures.instances import Instances

MATCH_IOU = 0.5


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


def judge(result: Instances, objects: Instances) -> Verdicts:
    """Match one image's detections to its objects, at IoU 0.5.

    Each detection is compared with the object of its class that it overlaps most. It is a false positive
    if a detection with a higher score has already found that object.
    """
    true = np.zeros(len(result.scores), bool)
    in_region: np.ndarray = true.copy()
    if len(objects.ignore_boxes):
        in_region = shares_inside(result.boxes, objects.ignore_boxes).max(axis=1) >= MATCH_IOU
    if not len(objects.boxes):
        return Verdicts(true, in_region, np.zeros(len(true), int))
    nearest, hit = np.zeros(len(true), int), true.copy()
    for span in spans(len(true), len(objects.boxes)):
        eligible = (result.labels[span, None] == objects.labels) & ~objects.crowd
        ious = overlaps(result.boxes[span], objects.boxes) * eligible
        nearest[span], hit[span] = ious.argmax(axis=1), ious.max(axis=1) >= MATCH_IOU
    on_difficult = hit & objects.difficult[nearest]

    order = np.argsort(-result.scores, kind="stable")
    contenders = order[(hit & ~on_difficult)[order]]
    true[contenders[np.unique(nearest[contenders], return_index=True)[1]]] = True

    same_class = result.labels[:, None] == objects.labels[objects.crowd]
    in_crowd = shares_inside(result.boxes, objects.boxes[objects.crowd]) * same_class
    return Verdicts(true, on_difficult | (~true & (in_region | (in_crowd >= MATCH_IOU).any(axis=1))), nearest)


def curves(records: Sequence[Record], results: Sequence[Instances], num_classes: int) -> list[Curve]:
    """Return the precision-recall curve of each class."""
    verdicts = [judge(result, record.objects) for record, result in zip(records, results, strict=True)]
    true = np.concatenate([verdict.true for verdict in verdicts])
    ignored = np.concatenate([verdict.ignored for verdict in verdicts])
    gt_labels = np.concatenate([record.objects.labels[record.objects.scored] for record in records])
    gt_counts = np.bincount(gt_labels, minlength=num_classes).tolist()

    by_class = []
    for own, count in zip(ranked_by_class(results, num_classes), gt_counts, strict=True):
        found = np.cumsum(true[own[~ignored[own]]])
        by_class.append(Curve(count, found / np.arange(1, len(found) + 1), found / max(count, 1)))
    return by_class
