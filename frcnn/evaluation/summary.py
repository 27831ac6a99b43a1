"""The scores of a split as text."""

from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import Metrics
from frcnn.utils.tables import format_cell, table


def metrics_table(metrics: Metrics) -> str:
    keys = ("objects", "ap", "ap50", "ap75", "voc07_ap", "voc12_ap")
    rows = [[name, *(row[key] for key in keys)] for name, row in metrics["per_class"].items()]
    rows.append(["all", *(metrics[key.replace("_ap", "_map")] for key in keys)])
    sizes = ", ".join(f"{size} {format_cell(metrics[f'ap_{size}'])}" for size in ("small", "medium", "large"))
    return (
        f"{table(['class', 'objects', 'AP', 'AP50', 'AP75', 'VOC07 AP', 'VOC12 AP'], rows)}\n"
        f"AP by size: {sizes}. Scored on {metrics['split']}, {metrics['images']} images, "
        f"with a limit of {metrics['max_detections']} detections per image. {leak_note(metrics)}"
    ).rstrip()
