"""COCO's average precision.

The results equal those of pycocotools, which is not used because its cost grows with images times classes.

COCO matches detections to objects once for each size range and IoU threshold. Here those 40 matchings run
together, as the bits of one integer. In shapes, D is the number of an image's detections.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from pycocotools import mask

from frcnn.data.records import Record
from frcnn.evaluation.results import ranked_by_class, shares_inside, spans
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
    records: Sequence[Record], results: Sequence[Instances], num_classes: int, limit: int
) -> CocoScores:
    """Return COCO's AP and average recall, over all classes and for each class.

    `limit` is the most detections that are scored for each image and class. The official metric uses 100.
    """
    order = order_of_ids(records)
    true, ignored = np.concatenate([match(results[i], records[i].objects, limit) for i in order], axis=1)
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


def order_of_ids(records: Sequence[Record]) -> list[int]:
    """Return the records' indices sorted by image id, which is how pycocotools orders equal scores."""
    return sorted(range(len(records)), key=lambda i: (isinstance(records[i].id, str), records[i].id))


def match(result: Instances, objects: Instances, limit: int) -> np.ndarray:
    """Match one image's detections to its objects, and return two bit masks for each detection, `[2, D]`.

    Each bit stands for one size range and IoU threshold. The first row says where the detection is a true
    positive, and the second row says where it is ignored.
    """
    order = np.lexsort((-result.scores, result.labels))
    labels = result.labels[order]
    kept = order[np.arange(len(order)) - np.searchsorted(labels, labels) < limit]
    true, ignored = verdicts = np.zeros((2, len(order)), np.int64)
    ignored[:] = EVERY_BIT
    ignored[kept] = _outside_size(_xywh(result.boxes[kept])[:, 2:].prod(axis=1))
    if len(objects.ignore_boxes):  # an ignored region acts as a crowd of every class
        inside = shares_inside(result.boxes[kept], objects.ignore_boxes).max(axis=1)
        ignored[kept] |= (inside[:, None] >= IOUS) @ BITS.sum(axis=0)

    gt_ignored, crowd = _ignored(objects).tolist(), objects.crowd.tolist()
    taken = [0] * len(crowd)
    for detection, group in groupby(_close_pairs(result, kept, objects), itemgetter(0)):
        pairs, on_counted, on_ignored = list(group), 0, 0
        for _, g, close in pairs:  # a scored object is matched before any ignored object
            won = close & ~(gt_ignored[g] | taken[g] | on_counted)
            on_counted |= won
            taken[g] |= won
        for _, g, close in pairs:
            won = close & gt_ignored[g] & ~(taken[g] | on_counted | on_ignored)
            on_ignored |= won
            taken[g] |= 0 if crowd[g] else won
        true[detection] = on_counted
        ignored[detection] = (int(ignored[detection]) & ~on_counted) | on_ignored
    return verdicts


def _close_pairs(result: Instances, kept: np.ndarray, objects: Instances) -> Iterator[tuple[int, int, int]]:
    """Yield a detection, an object of its class, and a bit mask of the IoU thresholds that the pair reaches.

    The detections come in the order of `kept`. The objects of each detection come by falling IoU, and with
    equal IoU the later object comes first, as in pycocotools.
    """
    kept = kept[np.isin(result.labels[kept], objects.labels)]
    for own in (kept[span] for span in spans(len(kept), len(objects.boxes))):
        ious = mask.iou(_xywh(result.boxes[own]), _xywh(objects.boxes), objects.crowd.astype(np.uint8))
        d, g = np.nonzero((ious >= IOUS[0]) & (result.labels[own, None] == objects.labels))
        close = (ious[d, g, None] >= IOUS) @ BITS.sum(axis=0)
        order = np.lexsort((-g, -ious[d, g], d))
        yield from zip(own[d[order]].tolist(), g[order].tolist(), close[order].tolist(), strict=True)


def _ignored(objects: Instances) -> np.ndarray:
    """Return for each object a bit mask of the matchings that ignore it."""
    return np.where(objects.scored, _outside_size(objects.areas), EVERY_BIT)


def _outside_size(areas: np.ndarray) -> np.ndarray:
    low, high = np.transpose(list(SIZES.values()))
    return ((areas[:, None] < low) | (areas[:, None] > high)) @ BITS.sum(axis=1)


def _xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1, dtype=np.float64)


def _ap_and_recall(hits: np.ndarray, objects: int) -> tuple[float, float]:
    """Return a class's AP and recall. `hits` lists its detections by falling score, nonzero where true."""
    ranks = np.flatnonzero(hits) + 1
    found = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate(np.append(found / ranks, 0)[::-1])[::-1]
    return envelope[np.searchsorted(found / objects, RECALLS)].mean(), len(ranks) / objects


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None
