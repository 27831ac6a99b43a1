"""The data for the report's script, which script/data.js reads.

The threshold slider has fixed positions, or stops, and each score is stored as the last stop that keeps it.
The tables have a row for everything in the split, so that the script counts and draws from the same rows. A
row's `image` is an index into `images`, or -1 if that image did not fit in the page.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from frcnn.data.loader.transforms import input_size
from frcnn.explain.errors import FALSE_KINDS, best_wrong_class
from frcnn.explain.findings import Findings
from frcnn.explain.groups import sizes_and_ratios
from frcnn.explain.report.browser_images import Table, embedded_images, last_stop, table
from frcnn.explain.report.suspects_file import HEADER, csv_line
from frcnn.explain.wording import describe_errors, describe_steps, describe_suspects


def browser_data(findings: Findings) -> dict[str, Any]:
    """Return the data that the page embeds as JSON."""
    report, task = findings.report, findings.config.task
    best = report["best_threshold"]["score"] if report["best_threshold"] else 0
    stops = np.union1d(np.arange(101) / 100, [best])
    images = embedded_images(findings, stops)
    places = {key: place for place, key in enumerate(images)}
    record_places = np.array([places.get(id(record), -1) for record in findings.records])
    steps, kinds = describe_steps(findings.funnel.steps, findings.config), describe_errors(task)
    return {
        "task": task,
        "classes": report["classes"],
        "steps": [{"name": name, "reason": step.reason} for name, step in steps.items()],
        "kinds": [{"name": name, "title": kinds[name].title} for name in FALSE_KINDS],
        "suspectKinds": describe_suspects(task),
        "stops": stops.tolist(),
        "bestStop": int(stops.searchsorted(best)),
        "otherRun": report["against"] and report["against"]["name"],
        "comparedThreshold": report["against"] and report["against"]["threshold"],
        "csvHeader": HEADER,
        "images": list(images.values()),
        "objects": _objects(findings, record_places, stops),
        "falsePositives": _false_positives(findings, record_places, stops),
        "suspects": _suspects(findings, places),
        "changes": _changes(findings, places),
    }


def _objects(findings: Findings, record_places: np.ndarray, stops: np.ndarray) -> Table:
    """Return the table of the labelled objects that count in the scores.

    The column `step` gives the funnel step at which an object is lost if no detection passes the threshold.
    """
    funnel, judged = findings.funnel, findings.judged
    scored, (sizes, ratios) = judged.objects.scored, sizes_and_ratios(funnel.shapes)
    wrong_labels, wrong_scores = best_wrong_class(judged)
    return _merged(
        record_places[funnel.image],
        funnel.position,
        label=funnel.labels,
        size=sizes,
        ratio=ratios,
        step=funnel.passed.clip(max=funnel.steps.index("threshold")),
        stop=last_stop(stops, judged.gt_scores[scored]),
        boxStop=last_stop(stops, judged.gt_box_scores[scored]),
        confusedAs=wrong_labels[scored],
        confusedStop=last_stop(stops, wrong_scores[scored]),
    )


def _false_positives(findings: Findings, record_places: np.ndarray, stops: np.ndarray) -> Table:
    judged = findings.judged
    false = np.flatnonzero(judged.kinds < len(FALSE_KINDS))
    image, boxes = judged.image[false], judged.found.boxes[false]
    own_sizes = [(record.height, record.width) for record in findings.records]
    scales = np.divide([input_size(*size, findings.config.input) for size in own_sizes], own_sizes)[:, ::-1]
    sizes, ratios = sizes_and_ratios((boxes[:, 2:] - boxes[:, :2]) * scales[image])
    return _merged(
        record_places[image],
        false - judged.image.searchsorted(image),
        label=judged.found.labels[false],
        size=sizes,
        ratio=ratios,
        kind=judged.kinds[false],
        stop=last_stop(stops, judged.found.scores[false]),
    )


def _merged(image: np.ndarray, index: np.ndarray, **columns: np.ndarray) -> Table:
    """Return a table in which equal rows without an image become one row, with their number as `count`."""
    columns = {"image": image, "index": np.where(image < 0, -1, index), **columns}
    rows, counts = np.unique(np.column_stack(list(columns.values())), axis=0, return_counts=True)
    return table(**dict(zip(columns, rows.T, strict=True)), count=counts)


def _suspects(findings: Findings, places: Mapping[int, int]) -> Table:
    """Return the suspect labels. `key` identifies a label to its mark, and `csv` is its line in the file."""
    suspects, rows = findings.suspects, findings.report["suspect_labels"]
    images = [places.get(id(each.record), -1) for each in suspects]
    labels = {name: label for label, name in enumerate(findings.report["classes"])}
    lines = [csv_line(rank, row) for rank, row in enumerate(rows, start=1)]
    keys = [f"{row['file']} {row['class']} {[round(side) for side in row['box']]}" for row in rows]
    return table(
        image=images,
        index=[each.position for each in suspects],
        detection=[each.detection for each in suspects],
        rank=list(range(1, len(rows) + 1)),
        kind=[each.kind for each in suspects],
        label=[labels[row["suggested"] if row["class"] is None else row["class"]] for row in rows],
        split=[row["split"] for row in rows],
        key=[key if image >= 0 else None for key, image in zip(keys, images, strict=True)],
        csv=[line if image >= 0 else None for line, image in zip(lines, images, strict=True)],
        count=[1] * len(rows),
    )


def _changes(findings: Findings, places: Mapping[int, int]) -> Table:
    """Return the objects that only one of the compared runs finds."""
    changed = findings.comparison.changed if findings.comparison else {}
    rows = [(name, record, position) for name, own in changed.items() for record, position in own]
    return table(
        image=[places.get(id(record), -1) for _, record, _ in rows],
        index=[position for _, _, position in rows],
        label=[int(record.objects.labels[position]) for _, record, position in rows],
        change=[name for name, _, _ in rows],
        count=[1] * len(rows),
    )
