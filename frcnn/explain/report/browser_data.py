"""The data for the report's JavaScript: error counts for all images, and as many images as fit."""

import base64
import io
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.data.images.reduced import read_preview
from frcnn.data.records import Record
from frcnn.explain.errors import FALSE_KINDS, IGNORED, judge_split
from frcnn.explain.explanation import STEPS
from frcnn.explain.findings import Findings
from frcnn.structures.instances import Instances

MAX_BYTES = 20_000_000  # for all embedded images and their boxes
ROW_BYTES = 45  # the approximate size of one box in the page
MAX_SUSPECTS = 200
SIDES = 640, 2048  # the range that an embedded image's longer side is reduced to
OBJECT_SIDE = 24  # within that range, small objects keep about this many pixels a side


def browser_data(findings: Findings) -> dict[str, Any]:
    """Return the data that the page embeds as JSON.

    The threshold slider has fixed positions, or stops. Each score is stored as the last stop that keeps it.
    """
    report, records, judged, funnel = findings.report, findings.records, findings.judged, findings.funnel
    best = report["best_threshold"]["score"] if report["best_threshold"] else 0
    stops = np.union1d(np.arange(101) / 100, [best])
    counted = judged.kinds != IGNORED
    columns = judged.found.labels, judged.kinds, _stop(stops, judged.found.scores)
    shape = len(report["classes"]), IGNORED, len(stops)
    cells, counts = np.unique(np.ravel_multi_index([c[counted] for c in columns], shape), return_counts=True)

    scored = {id(record): number for number, record in enumerate(records)}
    images: list[dict[str, Any]] = []
    places: dict[int, int] = {}
    size = 0
    for record, result in _most_telling_first(findings, best):
        if id(record) in places:
            continue
        image = _image(record, result, stops)
        image["scored"] = id(record) in scored
        size += len(image["jpeg"]) + ROW_BYTES * (len(image["objects"]) + len(image["detections"]))
        if size > MAX_BYTES and images:
            break
        own = funnel.image == scored.get(id(record), -1)
        image["lost"] = dict(zip(funnel.position[own].tolist(), funnel.passed[own].tolist(), strict=True))
        places[id(record)] = len(images)
        images.append(image)
    return {
        "classes": report["classes"],
        "kinds": FALSE_KINDS,
        "steps": [STEPS[step].title for step in funnel.steps],
        "stops": stops.tolist(),
        "best": int(stops.searchsorted(best)),
        "objects": np.bincount(funnel.labels, minlength=shape[0]).tolist(),
        "counts": np.column_stack([*np.unravel_index(cells, shape), counts]).tolist(),
        "images": images,
        "images_left_out": len(scored.keys() - places.keys()),
        "suspects": [
            [
                places[id(each.record)],
                each.kind,
                each.position,
                each.detection,
                row["suspicion"],
                row["split"],
            ]
            for each, row in zip(findings.suspects, report["suspect_labels"], strict=True)
            if id(each.record) in places
        ],
        "changed": [
            [places[id(record)], name, position]
            for name, own_objects in findings.changed.items()
            for record, position in own_objects
            if id(record) in places
        ],
    }


def _most_telling_first(findings: Findings, score: float) -> Iterator[tuple[Record, Instances]]:
    """Alternate between the images with the most errors and those with the most suspicious labels."""
    judged = findings.judged
    false = judged.image[(judged.kinds < len(FALSE_KINDS)) & (judged.found.scores >= score)]
    missed = judged.gt_image[judged.objects.scored & (judged.gt_scores < score)]
    errors = np.bincount(np.concatenate([false, missed]), minlength=len(findings.records))
    worst = [(findings.records[i], findings.results[i]) for i in np.argsort(-errors, kind="stable")]
    suspect = [(each.record, each.result) for each in findings.suspects[:MAX_SUSPECTS]]
    return filter(None, chain.from_iterable(zip_longest(worst, suspect)))


def _image(record: Record, result: Instances, stops: np.ndarray) -> dict[str, Any]:
    judged, objects = judge_split([record], [result]), record.objects
    sides = np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1).clip(min=1))
    small = np.percentile(sides, 25) if len(sides) else np.inf
    side = int(np.clip(max(record.height, record.width) * OBJECT_SIDE / small, *SIDES))
    Image.fromarray(read_preview(record, side)[0]).save(buffer := io.BytesIO(), "JPEG", quality=70)

    def rows(boxes: np.ndarray, *columns: np.ndarray) -> list[Any]:
        return list(zip(boxes.astype(float).round(1).tolist(), *(c.tolist() for c in columns), strict=True))

    scores = result.scores.round(3), _stop(stops, result.scores)
    return {
        "name": Path(record.path).name if record.path else str(record.id),
        "size": [record.width, record.height],
        "jpeg": base64.b64encode(buffer.getvalue()).decode(),
        "objects": rows(objects.boxes, objects.labels, _stop(stops, judged.gt_scores), objects.scored),
        "detections": rows(result.boxes, result.labels, *scores, judged.kinds, judged.target),
    }


def _stop(stops: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return stops.searchsorted(scores, side="right") - 1
