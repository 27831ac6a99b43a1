"""Showing the scores of a split."""

import logging
from collections.abc import Mapping
from typing import Any

from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import Metrics, ap_name, leading, leading_prefix
from frcnn.evaluation.rare_classes import rare_class_note
from frcnn.utils.tables import format_cell, table

log = logging.getLogger(__name__)
MAX_CLASSES_SHOWN = 12
RULES = {"voc07": "VOC07 AP", "voc12": "VOC12 AP", "dota": "DOTA AP"}


def log_scores(metrics: Metrics, dataset_format: str) -> None:
    """Log the scores by class, and then the overall AP, AP50, precision and recall.

    The task's own scores come first. The VOC metrics are shown only for boxes in the VOC format. A long class
    table goes to the debug level.
    """
    own, name, prefix = leading(metrics), ap_name(metrics), leading_prefix(metrics)
    sizes = ", ".join(f"{size} {format_cell(own[f'ap_{size}'])}" for size in ("small", "medium", "large"))
    log.debug("%s by object size: %s. Detections per image: at most %d.", name, sizes, own["max_detections"])

    columns = {"objects": "objects"} | {f"{prefix}ap{iou}": f"{name}{iou}" for iou in ("", 50, 75)}
    rules = ["voc07", "voc12"] if dataset_format == "voc" and not prefix else []
    rules += ["dota"] if "dota_map" in metrics else []
    columns |= {f"{rule}_ap": RULES[rule] for rule in rules}
    columns |= {"ap": "box AP", "ap50": "box AP50"} if prefix else {}
    overall = metrics | {f"{rule}_ap": metrics[f"{rule}_map"] for rule in rules}
    header, total = ["class", *columns.values()], ["all", *(overall[key] for key in columns)]
    rows = [[text, *(scores[key] for key in columns)] for text, scores in metrics["per_class"].items()]
    if len(rows) > MAX_CLASSES_SHOWN:
        log.debug("%s", table(header, rows))
        log.info("The scores of all %d classes are in metrics.json, and --verbose shows them.", len(rows))
        rows = []
    log.info("%s", table(header, [*rows, total]))
    images = f"{metrics['images']} image{'s' * (metrics['images'] != 1)}"
    log.info("Scores on %s (%s): %s.", metrics["split"], images, _headline(metrics))
    for note in filter(None, (_mask_note(metrics), rare_class_note(metrics), leak_note(metrics))):
        log.info("%s", note)


def ap_text(metrics: Mapping[str, Any]) -> str:
    """Return the task's two main scores as a phrase, such as "AP 0.412, AP50 0.733"."""
    own, name = leading(metrics), ap_name(metrics)
    if own["ap"] is None:
        return "none, because there are no objects to score"
    return f"{name} {own['ap']:.3f}, {name}50 {own['ap50']:.3f}"


def _headline(metrics: Metrics) -> str:
    own = leading(metrics)
    if own["ap"] is None or "precision" not in own:  # older runs did not record the precision
        return ap_text(metrics)
    if own["threshold"] is None:
        return f"{ap_text(metrics)}, precision 0.000, recall 0.000"
    return (
        f"{ap_text(metrics)}, precision {own['precision']:.3f}, recall {own['recall']:.3f} "
        f"at the score threshold with the best F1, {own['threshold']:.2f}"
    )


def _mask_note(metrics: Metrics) -> str:
    """Return a sentence about the objects that mask AP could not count, or "" if there are none."""
    objects = metrics["objects"]
    with_masks = metrics.get("objects_with_masks", objects)
    if with_masks == objects:
        return ""
    if not with_masks:
        return "No scored object was labelled with a mask, so these scores are those of the boxes."
    return f"Mask AP counts {with_masks} of the {objects} objects. The others were labelled with only a box."
