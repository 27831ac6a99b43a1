"""Computes all the scores of one split, as `metrics.json` holds them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from frcnn.config.fields import Task
from frcnn.data.records import Split
from frcnn.evaluation.coco import coco_scores, for_task_ap
from frcnn.evaluation.overlap import Pairs, box_pairs, dota_pairs, has_mask, task_of, task_pairs
from frcnn.evaluation.thresholds import best_threshold
from frcnn.evaluation.voc import Curve, outcomes
from frcnn.structures.instances import Instances

Metrics = dict[str, Any]
# The keys without a prefix describe upright boxes. A task's own scores have the same keys, with its prefix.
PREFIXES: dict[Task, str] = {"masks": "mask_", "rotated": "rotated_"}


def score(
    split: Split,
    results: Sequence[Instances],
    classes: Sequence[str],
    max_detections: int,
    pairs: Sequence[Pairs] | None = None,
) -> Metrics:
    """Return the scores of one result for each image of the split.

    Scores are fractions. A class without objects scores None, and is left out of the means. A caller who has
    each image's `task_pairs` already can pass them as `pairs`.
    """
    records, task, count = split.records, task_of(results), len(classes)
    objects = [record.objects for record in records]
    pairs = pairs or list(map(task_pairs, results, records))
    upright = pairs if task == "boxes" else list(map(box_pairs, results, objects))
    overall, rows, curves = _scores(split, results, count, max_detections, upright)

    extra = {"voc07": [each.ap_11_point() for each in curves], "voc12": [each.ap_area() for each in curves]}
    if task == "rotated":
        by_dota = outcomes(records, results, count, list(map(dota_pairs, results, objects)))
        extra["dota"] = [each.ap_11_point() for each in by_dota.curves()]
    for label, (row, curve) in enumerate(zip(rows, curves, strict=True)):
        row |= {f"{rule}_ap": aps[label] if curve.objects else None for rule, aps in extra.items()}
        row["objects"] = curve.objects
    overall |= {f"{rule}_map": _mean(row[f"{rule}_ap"] for row in rows) for rule in extra}

    if prefix := PREFIXES.get(task):
        own, own_rows, _ = _scores(split, results, count, max_detections, pairs, by_task=True)
        overall = with_prefix(own, prefix) | overall
        rows = [with_prefix(first, prefix) | second for first, second in zip(own_rows, rows, strict=True)]
    if task == "masks":
        overall["objects_with_masks"] = sum(int((has_mask(each) & each.scored).sum()) for each in objects)
    similar = split.similar_ids
    return overall | {
        "split": split.name,
        "images": len(records),
        "trained_on": split.trained_on,
        "left_out": split.left_out,
        "similar_to_training": None if similar is None else sum(each.id in similar for each in records),
        "objects": sum(curve.objects for curve in curves),
        "max_detections": max_detections,
        "per_class": dict(zip(classes, rows, strict=True)),
    }


def with_prefix(scores: Mapping[str, Any], prefix: str) -> Metrics:
    """Return the scores with `prefix` before each key."""
    return {prefix + key: value for key, value in scores.items()}


def leading_prefix(metrics: Mapping[str, Any]) -> str:
    """Return the prefix of the task's own scores, or "" if only the boxes could be scored."""
    return next((prefix for prefix in PREFIXES.values() if metrics.get(f"{prefix}ap") is not None), "")


def leading(metrics: Mapping[str, Any]) -> Metrics:
    """Return the metrics with the task's own values under the keys that have no prefix, also by class.

    Example:
        >>> leading({"ap": 0.5, "mask_ap": 0.4})["ap"]
        0.4
    """
    prefix = leading_prefix(metrics)

    def own(scores: Mapping[str, Any]) -> Metrics:
        return {key: scores.get(prefix + key, value) for key, value in scores.items()}

    if "per_class" not in metrics:
        return own(metrics)
    return own(metrics) | {"per_class": {name: own(row) for name, row in metrics["per_class"].items()}}


def ap_name(metrics: Mapping[str, Any]) -> str:
    """Return what to call the `leading` AP: "AP", "mask AP" or "rotated AP"."""
    return leading_prefix(metrics).replace("_", " ") + "AP"


def main_scores(metrics: Mapping[str, Any]) -> Metrics:
    """Return only AP and AP50, of the boxes and of the task."""
    return {p + key: metrics[p + key] for p in ("", leading_prefix(metrics)) for key in ("ap", "ap50")}


def _scores(
    split: Split,
    results: Sequence[Instances],
    num_classes: int,
    limit: int,
    pairs: Sequence[Pairs],
    by_task: bool = False,
) -> tuple[Metrics, list[Metrics], list[Curve]]:
    """Return the scores by one kind of overlap: overall, for each class, and each class's curve."""
    judged = outcomes(split.records, results, num_classes, pairs)
    best, curves = best_threshold(judged), judged.curves()
    found = [round(curve.recall.max(initial=0) * curve.objects) for curve in curves]

    records = for_task_ap(split.records, results) if by_task else split.records
    coco = coco_scores(records, results, num_classes, limit, pairs)
    others = [i for i, each in enumerate(records) if each.id not in (split.similar_ids or ())]
    without_similar = coco.overall if split.similar_ids is not None and others else {}
    if without_similar and len(others) < len(records):
        select = partial(_select, others)
        without_similar = coco_scores(select(records), select(results), num_classes, limit, select(pairs))[0]
    overall = coco.overall | {
        "threshold": best.score if best else None,
        "precision": best.precision if best else None,
        "recall": best.recall if best else None,
        "true_positives": sum(found),
        "ap_without_similar": without_similar.get("ap"),
        "ap50_without_similar": without_similar.get("ap50"),
    }
    return (
        overall,
        [row | {"true_positives": n} for row, n in zip(coco.per_class, found, strict=True)],
        curves,
    )


def _select(indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return [values[index] for index in indices]


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
