"""COCO's average precision, through pycocotools."""

import contextlib
import io
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.data.records import Record
from frcnn.evaluation.results import Result, spans

Scores = dict[str, float | None]


class CocoScores(NamedTuple):
    overall: Scores
    per_class: list[Scores]


def coco_scores(records: Sequence[Record], results: Sequence[Result], classes: int, limit: int) -> CocoScores:
    """`limit` is the number of detections scored for each image and class: 100 in the official metric."""
    gt: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    # pycocotools breaks ties in score by image id, so the images keep the order of their ids.
    pairs = sorted(
        zip(records, results, strict=True), key=lambda pair: (isinstance(pair[0].id, str), pair[0].id)
    )
    for image, (record, result) in enumerate(pairs):
        objects = record.objects
        # An area outside every size bucket has a difficult object ignored, without a crowd's looser IoU.
        areas = np.where(objects.difficult, -1, objects.areas)
        gt += _rows(image, objects.boxes, category_id=objects.labels, area=areas, iscrowd=objects.crowd)
        areas = (result.boxes[:, 2:] - result.boxes[:, :2]).prod(axis=1)
        found += _rows(image, result.boxes, category_id=result.labels, area=areas, score=result.scores)

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = SparseEval(
            _index(gt, len(records), classes), _index(found, len(records), classes), "bbox"
        )
        evaluation.params.maxDets = [limit]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]  # [IoU, recall, class, size]
    recall = evaluation.eval["recall"][..., 0]  # [IoU, class, size]

    def by_iou(values: np.ndarray) -> Scores:
        return {"ap": _mean(values), "ap50": _mean(values[0]), "ap75": _mean(values[5])}

    by_size = {
        f"ap_{size}": _mean(precision[..., i]) for i, size in enumerate(("small", "medium", "large"), 1)
    }
    overall = by_iou(precision[..., 0]) | by_size | {"ar": _mean(recall[..., 0])}
    return CocoScores(overall, [by_iou(precision[:, :, label, 0]) for label in range(classes)])


class SparseEval(COCOeval):
    """pycocotools' matching, over overlapping pairs alone. Its own loop takes minutes on crowded images."""

    def computeIoU(self, image: int, label: int) -> list[tuple[int, int, float]]:
        """The detection's rank, the object and the IoU of each pair that could match."""
        gt, found = self._gts[image, label], self._ranked(image, label)
        boxes, crowds = np.array([row["bbox"] for row in gt]), [row["iscrowd"] for row in gt]
        pairs = []
        for span in spans(len(found), len(gt)) if gt else ():
            ious = mask.iou([row["bbox"] for row in found[span]], boxes, crowds)
            close = np.argwhere(ious >= self.params.iouThrs[0]).tolist()
            pairs += [(span.start + d, g, float(ious[d, g])) for d, g in close]
        return pairs

    def _ranked(self, image: int, label: int) -> list[dict[str, Any]]:
        return sorted(self._dts[image, label], key=lambda row: -row["score"])[: self.params.maxDets[-1]]

    def evaluateImg(self, image: int, label: int, areas: list[float], limit: int) -> dict[str, Any] | None:
        gt, found = self._gts[image, label], self._ranked(image, label)
        if not gt and not found:
            return None
        ignored = [bool(row["iscrowd"]) or not areas[0] <= row["area"] <= areas[1] for row in gt]
        thresholds = self.params.iouThrs.tolist()

        # Each detection's options, best first: objects that count, then by IoU, then the later one.
        options: dict[int, list[tuple[bool, float, int]]] = defaultdict(list)
        for d, g, iou in self.ious[image, label]:
            insort(options[d], (ignored[g], -iou, -g))

        matched = np.zeros((len(thresholds), len(found)), bool)
        skipped = np.tile([not areas[0] <= row["area"] <= areas[1] for row in found], (len(thresholds), 1))
        for t, threshold in enumerate(thresholds):
            taken = set()
            for d, own in options.items():
                for is_ignored, iou, g in own:
                    if -iou >= threshold and (g not in taken or gt[-g]["iscrowd"]):
                        taken.add(g)
                        matched[t, d], skipped[t, d] = True, is_ignored
                        break
        scores = [row["score"] for row in found]
        return {"dtScores": scores, "dtMatches": matched, "dtIgnore": skipped, "gtIgnore": np.array(ignored)}


def _rows(image: int, boxes: np.ndarray, **columns: np.ndarray) -> list[dict[str, Any]]:
    columns["bbox"] = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


def _index(rows: list[dict[str, Any]], images: int, classes: int) -> COCO:
    """Built directly, as `loadRes` refuses an empty list. Ids start at 1, as 0 would read as no match."""
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": [row | {"id": number} for number, row in enumerate(rows, start=1)],
    }
    index.createIndex()
    return index


def _mean(values: np.ndarray) -> float | None:
    defined = values[values > -1]  # pycocotools writes -1 where there are no objects
    return float(defined.mean()) if defined.size else None
