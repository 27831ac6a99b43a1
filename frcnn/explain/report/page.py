"""Rendering `report.html`, a single file that includes its images, style and script.

page.html lists the page's sections, which are the templates in sections/. The script is in script/.
"""

from functools import cache
from importlib.resources import files

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from frcnn.data.problems import counted
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import ap_name, leading
from frcnn.evaluation.rare_classes import rare_class_note
from frcnn.evaluation.thresholds import MIN_OBJECTS
from frcnn.evaluation.voc import Curve
from frcnn.explain.advice import MIN_GAIN, VERDICTS
from frcnn.explain.findings import Findings
from frcnn.explain.groups import RATIO_NAMES, SIZE_NAMES
from frcnn.explain.report import sentences
from frcnn.explain.report.anchor_crops import anchor_crops
from frcnn.explain.report.browser_data import browser_data
from frcnn.explain.wording import SHAPE_NOUNS, describe_errors, describe_steps

PAGE, PACKAGE = "report.html", "frcnn.explain.report"
SCRIPTS = (
    *("data", "helpers", "drawing", "zoom", "viewer", "gallery"),  # the parts that the sections share
    *("counts", "errors", "marks", "suspects", "comparison", "controls"),
)
MAX_CLASSES = 30  # in the confusion matrix
MAX_CURVES = 100


def explain_page(title: str, findings: Findings, suspects_file: str) -> str:
    """Return the report as HTML. `suspects_file` is the name of the CSV file that the page refers to."""
    report, task, steps = findings.report, findings.config.task, findings.funnel.steps
    classes, metrics = report["classes"], report["metrics"]
    in_matrix = _classes_by_errors(np.array(report["confusion"]), findings.judged.found.labels)
    curves = zip(classes, findings.judged.outcomes(len(classes)).curves(), strict=True)
    drawn = [(name, curve) for name, curve in curves if curve.objects]
    template = _environment().get_template("page.html")
    return template.render(
        title=title,
        style=_source("style.css"),
        script="\n".join(_source(f"script/{name}.js") for name in SCRIPTS),
        data=browser_data(findings),
        report=report,
        scores=leading(metrics),
        ap=ap_name(metrics),
        shape=SHAPE_NOUNS[task],
        leaks=leak_note(metrics),
        rare_note=rare_class_note(metrics, score_format=".1%"),
        steps=describe_steps(steps, findings.config),
        # The slider moves objects only into the threshold's step and the steps after it.
        losing_steps=[
            name for i, name in enumerate(steps) if report["lost"][name] or i >= steps.index("threshold")
        ],
        kinds=describe_errors(task),
        confusion_classes=sorted(in_matrix[:MAX_CLASSES]),
        classes_left_out=len(in_matrix[MAX_CLASSES:]),
        suspects_file=suspects_file,
        curves={name: _points(curve) for name, curve in drawn[:MAX_CURVES]},
        curves_left_out=len(drawn[MAX_CURVES:]),
        preferences=[anchor_crops(preference, classes) for preference in findings.preferences],
    )


@cache
def _environment() -> Environment:
    """Return the templates' loader, with the filters and the constants that they use."""
    environment = Environment(
        loader=PackageLoader(PACKAGE, ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "share": lambda part, whole=1: "-" if part is None or not whole else f"{part / whole:.1%}",
        "points": lambda gain: f"{100 * gain:z.1f}",
        "score": "{:.3f}".format,
        "change": sentences.signed_points,
        "interval": sentences.interval_points,
        "counted": counted,
        "numbered": lambda items: list(enumerate(items)),
    }
    environment.globals |= {
        "sentences": sentences,
        "size_names": SIZE_NAMES,
        "ratio_names": RATIO_NAMES,
        "verdicts": VERDICTS,
        "min_gain": MIN_GAIN,
        "min_objects": MIN_OBJECTS,
        "zip": zip,
    }
    return environment


def _source(name: str) -> str:
    return files(PACKAGE).joinpath(name).read_text(encoding="utf-8")


def _classes_by_errors(confusion: np.ndarray, detected: np.ndarray) -> list[int]:
    """Return the classes that are labelled or `detected`, starting with the one that has most errors."""
    errors = (confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal())[:-1]
    present = np.union1d(np.flatnonzero(confusion[:-1].sum(1)), detected)
    return present[np.argsort(-errors[present], kind="stable")].tolist()


def _points(curve: Curve) -> str:
    """Return the precision envelope as an SVG polygon in a 100 × 100 square."""
    reached = curve.recall.max(initial=0)
    recalls = np.linspace(0, reached, 100)
    precisions = np.append(curve.envelope(), 0)[np.searchsorted(curve.recall, recalls)]
    envelope = zip(recalls, precisions, strict=True)
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in [(0, 0), *envelope, (reached, 0)])
