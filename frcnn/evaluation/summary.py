"""Showing the scores of a split."""

import logging

from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import Metrics
from frcnn.utils.tables import format_cell, table

log = logging.getLogger(__name__)
MAX_CLASSES_SHOWN = 12
COLUMNS = {"objects": "objects", "ap": "AP", "ap50": "AP50", "ap75": "AP75"}
VOC_COLUMNS = {"voc07_ap": "VOC07 AP", "voc12_ap": "VOC12 AP"}


def log_scores(metrics: Metrics, dataset_format: str) -> None:
    """Log the scores by class, and then the overall AP, AP50, precision and recall.

    The VOC metrics are shown only for data in the VOC format. A long class table goes to the debug level.
    """
    sizes = ", ".join(f"{size} {format_cell(metrics[f'ap_{size}'])}" for size in ("small", "medium", "large"))
    log.debug("AP by object size: %s. Detections per image: at most %d.", sizes, metrics["max_detections"])

    columns = COLUMNS | (VOC_COLUMNS if dataset_format == "voc" else {})
    overall = metrics | {"voc07_ap": metrics["voc07_map"], "voc12_ap": metrics["voc12_map"]}
    header, total = ["class", *columns.values()], ["all", *(overall[key] for key in columns)]
    rows = [[name, *(scores[key] for key in columns)] for name, scores in metrics["per_class"].items()]
    if len(rows) > MAX_CLASSES_SHOWN:
        log.debug("%s", table(header, rows))
        log.info("The scores of all %d classes are in metrics.json, and --verbose shows them.", len(rows))
        rows = []
    log.info("%s", table(header, [*rows, total]))
    images = f"{metrics['images']} image{'s' * (metrics['images'] != 1)}"
    log.info("Scores on %s (%s): %s.", metrics["split"], images, _headline(metrics))
    if note := leak_note(metrics):
        log.info("%s", note)


def ap_text(metrics: Metrics) -> str:
    """Return the two main scores as a phrase, such as "AP 0.412, AP50 0.733"."""
    if metrics["ap"] is None:
        return "none, because there are no objects to score"
    return f"AP {metrics['ap']:.3f}, AP50 {metrics['ap50']:.3f}"


def _headline(metrics: Metrics) -> str:
    if metrics["ap"] is None or "precision" not in metrics:  # older runs did not record the precision
        return ap_text(metrics)
    if metrics["threshold"] is None:
        return f"{ap_text(metrics)}, precision 0.000, recall 0.000"
    return (
        f"{ap_text(metrics)}, precision {metrics['precision']:.3f}, recall {metrics['recall']:.3f} "
        f"at the score threshold with the best F1, {metrics['threshold']:.2f}"
    )
