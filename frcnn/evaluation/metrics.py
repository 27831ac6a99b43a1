"""Computes all the scores of one split, as `metrics.json` holds them."""

from collections.abc import Iterable, Sequence
from typing import Any

from frcnn.data.records import Split
from frcnn.evaluation.coco import coco_scores
from frcnn.evaluation.thresholds import best_threshold
from frcnn.evaluation.voc import curves
from frcnn.structures.instances import Instances

Metrics = dict[str, Any]


def score(split: Split, results: Sequence[Instances], classes: Sequence[str], max_detections: int) -> Metrics:
    """Return the scores of one result for each image of the split.

    Scores are fractions. A class without objects scores None, and is left out of the means.
    """
    best = best_threshold(split.records, results)
    coco = coco_scores(split.records, results, len(classes), max_detections)
    per_class: dict[str, Metrics] = {
        name: {
            **scores,
            "voc07_ap": curve.ap_11_point() if curve.objects else None,
            "voc12_ap": curve.ap_area() if curve.objects else None,
            "objects": curve.objects,
            "true_positives": round(curve.recall.max(initial=0) * curve.objects),
        }
        for name, scores, curve in zip(
            classes, coco.per_class, curves(split.records, results, len(classes)), strict=True
        )
    }
    return {
        **coco.overall,
        "voc07_map": _mean(row["voc07_ap"] for row in per_class.values()),
        "voc12_map": _mean(row["voc12_ap"] for row in per_class.values()),
        "threshold": best.score if best else None,
        "precision": best.precision if best else None,
        "recall": best.recall if best else None,
        "split": split.name,
        "images": len(split.records),
        "trained_on": split.trained_on,
        "left_out": split.left_out,
        **_without_look_alikes(split, results, len(classes), max_detections, coco.overall),
        "objects": sum(row["objects"] for row in per_class.values()),
        "true_positives": sum(row["true_positives"] for row in per_class.values()),
        "max_detections": max_detections,
        "per_class": per_class,
    }


def _without_look_alikes(
    split: Split, results: Sequence[Instances], num_classes: int, max_detections: int, overall: Metrics
) -> Metrics:
    """Return the number of images that look like a training image, and the scores on the other images."""
    similar = split.similar_ids or ()
    others = [index for index, record in enumerate(split.records) if record.id not in similar]
    if split.similar_ids is None or not others:
        overall = {}
    elif len(others) < len(split.records):
        records, found = [split.records[i] for i in others], [results[i] for i in others]
        overall = coco_scores(records, found, num_classes, max_detections).overall
    return {
        "similar_to_training": None if split.similar_ids is None else len(split.records) - len(others),
        "ap_without_similar": overall.get("ap"),
        "ap50_without_similar": overall.get("ap50"),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
