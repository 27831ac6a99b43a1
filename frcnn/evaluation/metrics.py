"""All scores of one split, in the form of `metrics.json`."""

from collections.abc import Iterable, Sequence
from typing import Any

from frcnn.data.records import Split
from frcnn.evaluation.coco import coco_scores
from frcnn.evaluation.leaks import leak_metrics
from frcnn.evaluation.voc import curves
from frcnn.structures.instances import Instances

Metrics = dict[str, Any]


def score(split: Split, results: Sequence[Instances], classes: Sequence[str], max_detections: int) -> Metrics:
    """Scores are fractions. A class without objects scores None and is left out of the means."""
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
        "split": split.name,
        "images": len(split.records),
        **leak_metrics(split),
        "objects": sum(row["objects"] for row in per_class.values()),
        "true_positives": sum(row["true_positives"] for row in per_class.values()),
        "max_detections": max_detections,
        "per_class": per_class,
    }


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
