"""COCO's average precision.

The IoUs come from pycocotools, and the results equal those of its `COCOeval`. That class is not used, because
its cost grows with images times classes.

COCO matches detections to objects once for each size range and IoU threshold. Here those 40 matchings run
together, as the bits of one integer. In shapes, D is the number of an image's detections.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.overlap import Pairs, box_pairs, has_mask, task_of, task_pairs, xywh
from frcnn.evaluation.results import ranked_by_class, shares_inside
from frcnn.structures.instances import Instances

Scores = dict[str, float | None]

IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
BITS = 1 << np.arange(len(SIZES) * len(IOUS), dtype=np.int64).reshape(len(SIZES), len(IOUS))
EVERY_BIT = int(BITS.sum())


class CocoScores(NamedTuple):
    overall: Scores
    per_class: list[Scores]


def coco_scores(
    records: Sequence[Record],
    results: Sequence[Instances],
    num_classes: int,
    limit: int,
    pairs: Sequence[Pairs] | None = None,
) -> CocoScores:
    """Return COCO's AP and average recall, over all classes and for each class.

    Args:
        records: The labelled images.
        results: The detections of each image.
        num_classes: The number of classes.
        limit: The most detections that are scored for each image and class. The official metric uses 100.
        pairs: Each image's close pairs. The default is those of the upright boxes.
    """
    pairs = pairs or [box_pairs(found, each.objects) for found, each in zip(results, records, strict=True)]
    order = order_of_ids(records)
    true, ignored = np.hstack([match(results[i], records[i].objects, limit, pairs[i]) for i in order])
    gt_labels = np.concatenate([record.objects.labels for record in records])
    gt_ignored = np.concatenate([_ignored(record.objects) for record in records])
    gt_counts = [np.bincount(gt_labels[gt_ignored & bit == 0], minlength=num_classes) for bit in BITS[:, 0]]

    ap, recall = np.full((2, num_classes, *BITS.shape), np.nan)  # NaN where there are no objects
    for label, own in enumerate(ranked_by_class([results[i] for i in order], num_classes)):
        own_true, own_ignored = true[own], ignored[own]
        for (size, iou), bit in np.ndenumerate(BITS):
            if objects := gt_counts[size][label]:
                hits = own_true[own_ignored & bit == 0] & bit
                ap[label, size, iou], recall[label, size, iou] = _ap_and_recall(hits, objects)

    def by_iou(values: np.ndarray) -> Scores:
        return {"ap": _mean(values), "ap50": _mean(values[..., 0]), "ap75": _mean(values[..., 5])}

    by_size = {f"ap_{size}": _mean(ap[:, i]) for i, size in enumerate(SIZES) if i}
    overall = by_iou(ap[:, 0]) | by_size | {"ar": _mean(recall[:, 0])}
    return CocoScores(overall, [by_iou(values) for values in ap[:, 0]])


def task_scores(
    records: Sequence[Record],
    results: Sequence[Instances],
    num_classes: int,
    limit: int,
    pairs: Sequence[Pairs] | None = None,
) -> CocoScores:
    """Return `coco_scores` by the task's own overlap. `pairs` saves computing `task_pairs` again."""
    pairs = pairs or list(map(task_pairs, results, records))
    return coco_scores(for_task_ap(records, results), results, num_classes, limit, pairs)


def for_task_ap(records: Sequence[Record], results: Sequence[Instances]) -> Sequence[Record]:
    """Return the records as the task's own AP sees them.

    Mask AP ignores an object that has only a box, and the detection on it. If all objects of an image have
    only boxes, the whole image is ignored, since it could add nothing but false positives.
    """

    def with_boxes_ignored(record: Record) -> Record:
        objects, is_box = record.objects, ~has_mask(record.objects)
        if len(objects) and is_box.all():
            objects = objects.replace(ignore_boxes=np.array([[-1, -1, 1, 1]]) * np.inf)
        return replace(record, objects=objects.replace(difficult=objects.difficult | is_box))

    return list(map(with_boxes_ignored, records)) if task_of(results) == "masks" else records


def order_of_ids(records: Sequence[Record]) -> list[int]:
    """Return the records' indices sorted by image id, which is how pycocotools orders equal scores."""
    return sorted(range(len(records)), key=lambda i: (isinstance(records[i].id, str), records[i].id))


def match(result: Instances, objects: Instances, limit: int, pairs: Pairs) -> np.ndarray:
    """Match one image's detections to its objects, and return two bit masks for each detection, `[2, D]`.

    Each bit stands for one size range and IoU threshold. The first row says where the detection is a true
    positive, and the second row says where it is ignored.
    """
    order = np.lexsort((-result.scores, result.labels))
    labels = result.labels[order]
    kept = order[np.arange(len(order)) - np.searchsorted(labels, labels) < limit]
    true, ignored = verdicts = np.zeros((2, len(order)), np.int64)
    ignored[:] = EVERY_BIT
    ignored[kept] = _outside_size(xywh(result.boxes[kept])[:, 2:].prod(axis=1))
    if len(objects.ignore_boxes):  # an ignored region acts as a crowd of every class
        inside = shares_inside(result.boxes[kept], objects.ignore_boxes).max(axis=1)
        ignored[kept] |= (inside[:, None] >= IOUS) @ BITS.sum(axis=0)

    gt_ignored, crowd = _ignored(objects).tolist(), objects.crowd.tolist()
    taken = [0] * len(crowd)
    for detection, group in groupby(_in_order(pairs, kept, len(order)), itemgetter(0)):
        own, on_counted, on_ignored = list(group), 0, 0
        for _, g, close in own:  # a scored object is matched before any ignored object
            won = close & ~(gt_ignored[g] | taken[g] | on_counted)
            on_counted |= won
            taken[g] |= won
        for _, g, close in own:
            won = close & gt_ignored[g] & ~(taken[g] | on_counted | on_ignored)
            on_ignored |= won
            taken[g] |= 0 if crowd[g] else won
        true[detection] = on_counted
        ignored[detection] = (int(ignored[detection]) & ~on_counted) | on_ignored
    return verdicts


def _in_order(pairs: Pairs, kept: np.ndarray, detections: int) -> Iterator[tuple[int, int, int]]:
    """Yield a detection, an object of its class, and a bit mask of the IoU thresholds that the pair reaches.

    The detections come in the order of `kept`. The objects of each detection come by falling IoU, and with
    equal IoU the later object comes first, as in pycocotools.
    """
    rank = np.full(detections, -1)
    rank[kept] = np.arange(len(kept))
    pairs = pairs.select(rank[pairs.detection] >= 0)
    pairs = pairs.select(np.lexsort((-pairs.target, -pairs.iou, rank[pairs.detection])))
    close = (pairs.iou[:, None] >= IOUS) @ BITS.sum(axis=0)
    yield from zip(pairs.detection.tolist(), pairs.target.tolist(), close.tolist(), strict=True)


def _ignored(objects: Instances) -> np.ndarray:
    """Return for each object a bit mask of the matchings that ignore it."""
    return np.where(objects.scored, _outside_size(objects.areas), EVERY_BIT)


def _outside_size(areas: np.ndarray) -> np.ndarray:
    low, high = np.transpose(list(SIZES.values()))
    return ((areas[:, None] < low) | (areas[:, None] > high)) @ BITS.sum(axis=1)


def _ap_and_recall(hits: np.ndarray, objects: int) -> tuple[float, float]:
    """Return a class's AP and recall. `hits` lists its detections by falling score, nonzero where true."""
    ranks = np.flatnonzero(hits) + 1
    found = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate(np.append(found / ranks, 0)[::-1])[::-1]
    return envelope[np.searchsorted(found / objects, RECALLS)].mean(), len(ranks) / objects


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None
