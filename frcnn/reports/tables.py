"""Plain-text tables, the same in a terminal and in a log."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from frcnn.data.problems import Problem, summarise
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import Metrics
from frcnn.inference.measuring import Measured


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is set left and the others right. Floats get three decimals, and None a dash."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - cell_len(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))
    return "\n".join(lines)


def metrics_table(metrics: Metrics) -> str:
    keys = ("objects", "ap", "ap50", "ap75", "voc07_ap", "voc12_ap")
    rows = [[name, *(row[key] for key in keys)] for name, row in metrics["per_class"].items()]
    rows.append(["all", *(metrics[key.replace("_ap", "_map")] for key in keys)])
    sizes = ", ".join(f"{size} {_cell(metrics[f'ap_{size}'])}" for size in ("small", "medium", "large"))
    return (
        f"{table(['class', 'objects', 'AP', 'AP50', 'AP75', 'VOC07 AP', 'VOC12 AP'], rows)}\n"
        f"AP by size: {sizes}. Scored on {metrics['split']}, {metrics['images']} images, "
        f"with a limit of {metrics['max_detections']} detections per image. {leak_note(metrics)}"
    ).rstrip()


def precision_table(measured: Mapping[str, Measured], images: str) -> str:
    """The first row is what the others are compared with."""
    usual, *others = measured.values()
    rows = [
        [name, ap, ap50, f"{1000 * seconds:.0f}", f"{usual.seconds / seconds:.2f}×"]
        for name, (ap, ap50, seconds) in measured.items()
    ]
    loss = 100 * max((usual.ap or 0) - (each.ap or 0) for each in others)
    verdict = f" The export loses {loss:.1f} points of AP." * (loss >= 1)
    header = ["", "AP", "AP50", "ms per image", "speed"]
    return f"{table(header, rows)}\nMeasured on {images}, on this CPU.{verdict}"


def audit_text(report: dict[str, Any], holdout: float) -> str:
    """`report` is in the form of `check --json`."""
    splits, classes = report["splits"], report["classes"]
    keys = ["source", "images", "labelled", "boxes", "background_images", "difficult", "crowd"]
    keys += ["most_in_an_image"]
    by_split = [[use, *(counts[key] for key in keys)] for use, counts in splits.items()]
    by_class = [[name, *(counts["per_class"][name] for counts in splits.values())] for name in classes]
    problems = [Problem(**problem) for problem in report["problems"]]
    paragraphs = [
        f"{report['format'].upper()} data with {len(classes)} classes",
        table(["split", *(key.replace("_", " ") for key in keys)], by_split),
        table(["class", *splits], by_class),
        f"A seeded {holdout:.0%} of the training split is held out to validate on." * report["held_out"],
        f"Problems:\n{summarise(problems, examples=50)}" if problems else "No problems.",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else " ".join(str(value).split())
