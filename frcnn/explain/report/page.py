"""Rendering `report.html`, a single file that includes its images, style and script."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw

from frcnn.data.images.reduced import read_resized
from frcnn.data.records import Record
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.voc import Curve, curves
from frcnn.explain.error_costs import MEANINGS
from frcnn.explain.errors import MIN_OBJECTS
from frcnn.explain.explanation import STEPS
from frcnn.explain.findings import Findings
from frcnn.explain.preferences import Preference
from frcnn.explain.report.browser_data import browser_data
from frcnn.explain.report.text import comparison_sentence, gain_sentence, no_advice
from frcnn.structures.geometry import GeometricTransform

PAGE = "report.html"
ANCHOR_CROP_SIDE = 240
MAX_CLASSES = 30  # in the confusion matrix
MAX_CURVES = 100


class Crop(NamedTuple):
    """A small picture of one object and its anchors."""

    data: str  # a JPEG in base64
    caption: str
    image: str  # the class and the image that the object is from


def explain_page(title: str, findings: Findings, suspects_file: str) -> str:
    """Return the report as HTML. `suspects_file` is the name of the CSV file that the page refers to."""
    report = findings.report
    classes = report["classes"]
    confusion = np.array(report["confusion"])
    errors = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    present = [
        label for label in np.argsort(-errors[:-1], kind="stable") if errors[label] or confusion[label, label]
    ]
    by_class = curves(findings.records, findings.results, len(classes))
    environment = Environment(
        loader=PackageLoader("frcnn.explain.report", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["share"] = lambda part, whole=1: (
        "-" if part is None or not whole else f"{part / whole:.1%}"
    )
    environment.filters["points"] = lambda gain: "-" if gain is None else f"{100 * gain:.1f}"
    drawn = [(name, curve) for name, curve in zip(classes, by_class, strict=True) if curve.objects]
    return environment.get_template("explain.html").render(
        title=title,
        report=report,
        data=browser_data(findings),
        leaks=leak_note(report["metrics"]),
        steps=STEPS,
        meanings=MEANINGS,
        min_objects=MIN_OBJECTS,
        suspects_file=suspects_file,
        gain_sentence=gain_sentence,
        no_advice=no_advice,
        comparison_sentence=comparison_sentence,
        preferences=[_anchor_crops(preference, classes) for preference in findings.preferences],
        curves={name: _points(curve) for name, curve in drawn[:MAX_CURVES]},
        curves_left_out=len(drawn[MAX_CURVES:]),
        confused=sorted(present[:MAX_CLASSES]),
        classes_left_out=max(0, len(present) - MAX_CLASSES),
    )


def _anchor_crops(preference: Preference, classes: Sequence[str]) -> list[Crop]:
    record, position = preference.record, preference.position
    by_iou, learnt = preference.by_iou, preference.learnt
    box, name = record.objects.boxes[position], classes[record.objects.labels[position]]
    drawn = np.vstack([box, by_iou.boxes, learnt.boxes])
    frame = np.concatenate([drawn[:, :2].min(0), drawn[:, 2:].max(0)])
    return [
        Crop(
            _crop(record, box, choice.boxes, frame, ANCHOR_CROP_SIDE),
            f"{title}: IoU {choice.iou:.2f}, likelihood {choice.likelihood:.2f}",
            f"{name} in {record.id}",
        )
        for title, choice in (("Highest IoU", by_iou), ("Preferred", learnt))
    ]


def _crop(
    record: Record, box: np.ndarray, anchors: Iterable[np.ndarray], frame: np.ndarray, size: int
) -> str:
    """Return a square around `frame` as a base64 JPEG, with the object in red and the anchors in blue."""
    side = max((frame[2:] - frame[:2]).max() * 1.05, 1.6 * (box[2:] - box[:2]).max(), 32)
    corner = (frame[:2] + frame[2:] - side) / 2
    to_crop = GeometricTransform.crop_and_resize((*corner, *(corner + side)), (size, size))
    # The square may reach past the image's edges, so find the part of the crop that the image covers.
    covered = to_crop.move_boxes(np.array([0, 0, record.width, record.height])).round().clip(0, size)
    x1, y1, x2, y2 = covered.astype(int).tolist()
    image = Image.new("RGB", (size, size), "#eef1f5")
    if x1 < x2 and y1 < y2:
        pixels = read_resized(record, (y2 - y1, x2 - x1), to_crop.inverse().move_boxes(covered).tolist())
        image.paste(Image.fromarray(pixels), (x1, y1))
    outlines = [(box, "#ff2d55", 2), *((each, "#0a84ff", 1 if i else 3) for i, each in enumerate(anchors))]
    for corners, color, width in outlines:
        outline = to_crop.move_boxes(corners) + np.array([-1, -1, 1, 1])
        ImageDraw.Draw(image).rectangle(outline.tolist(), outline=color, width=width)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


def _points(curve: Curve) -> str:
    """Return the precision envelope as an SVG polygon in a 100 × 100 square."""
    reached = curve.recall.max(initial=0)
    recalls = np.linspace(0, reached, 100)
    precisions = np.append(curve.envelope(), 0)[np.searchsorted(curve.recall, recalls)]
    envelope = zip(recalls, precisions, strict=True)
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in [(0, 0), *envelope, (reached, 0)])
