"""The images that the page embeds, each with its labels and detections."""

import base64
import io
import json
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.config.fields import Task
from frcnn.data.images.reduced import read_preview
from frcnn.data.records import Record
from frcnn.explain.comparison import Side
from frcnn.explain.errors import FALSE_KINDS, IGNORED, TRUE, Judged, judge_split
from frcnn.explain.findings import Findings
from frcnn.structures.instances import Instances
from frcnn.structures.outlines import outlines

Table = dict[str, list[Any]]  # one list for each column

MAX_BYTES = 20_000_000  # for all embedded images and their objects
MAX_SUSPECTS = 200  # the images of this many suspect labels get a turn in the page
SIDES = 640, 2048  # the range that an embedded image's longer side is reduced to
OBJECT_SIDE = 24  # within that range, small objects keep about this many pixels a side
OUTLINE_TOLERANCE = 0.01  # the share of its size by which a mask's outline may move, to need fewer vertices


def embedded_images(findings: Findings, stops: np.ndarray) -> dict[int, dict[str, Any]]:
    """Return as many images as fit in the page, by the `id()` of their records. Splits may share ids."""
    images: dict[int, dict[str, Any]] = {}
    comparison, task, size = findings.comparison, findings.config.task, 0
    changed = (
        {id(record) for own in comparison.changed.values() for record, _ in own} if comparison else set()
    )
    for record, result in _most_telling_first(findings):
        if id(record) in images:
            continue
        image = _image(record, result, stops, task)
        if comparison and id(record) in changed:
            image["compared"] = {
                "ours": _compared(record, comparison.ours, task),
                "theirs": _compared(record, comparison.theirs, task),
            }
        size += len(json.dumps(image, separators=(",", ":")))
        if size > MAX_BYTES and images:
            break
        images[id(record)] = image
    return images


def table(**columns: np.ndarray | list[Any]) -> Table:
    """Return the columns in the form that `rowsOf` in the page's script reads."""
    return {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in columns.items()}


def last_stop(stops: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the last position of the threshold slider that keeps each score. A negative score gets -1."""
    return stops.searchsorted(scores, side="right") - 1


def _most_telling_first(findings: Findings) -> Iterator[tuple[Record, Instances]]:
    """Yield in turn the images with the most errors, the most suspicious labels, and changes between runs."""
    judged, funnel, best = findings.judged, findings.funnel, findings.report["best_threshold"]
    false = (judged.kinds < len(FALSE_KINDS)) & (judged.found.scores >= (best["score"] if best else 0))
    with_errors = np.concatenate([judged.image[false], funnel.image[funnel.passed < len(funnel.steps)]])
    errors = np.bincount(with_errors, minlength=len(findings.records))
    worst = [(findings.records[i], findings.results[i]) for i in np.argsort(-errors, kind="stable")]
    suspect = [(each.record, each.result) for each in findings.suspects[:MAX_SUSPECTS]]
    changes = findings.comparison.changed.values() if findings.comparison else ()
    changed = {id(record) for own in changes for record, _ in own}
    in_turns = zip_longest(worst, suspect, [pair for pair in worst if id(pair[0]) in changed])
    other_suspects = ((each.record, each.result) for each in findings.suspects[MAX_SUSPECTS:])
    return chain(filter(None, chain.from_iterable(in_turns)), other_suspects)


def _image(record: Record, result: Instances, stops: np.ndarray, task: Task) -> dict[str, Any]:
    judged, objects = judge_split([record], [result]), record.objects
    small = np.percentile(_sides(objects), 25) if len(objects) else np.inf
    side = int(np.clip(max(record.height, record.width) * OBJECT_SIDE / small, *SIDES))
    Image.fromarray(read_preview(record, side)[0]).save(buffer := io.BytesIO(), "JPEG", quality=70)
    return {
        "name": Path(record.path).name if record.path else str(record.id),
        "size": [record.width, record.height],
        "jpeg": base64.b64encode(buffer.getvalue()).decode(),
        "labels": _drawn(objects, task) | table(isIgnored=~objects.scored, boxDetection=judged.box_finder),
        "detections": _detections(judged, slice(None), task) | table(stop=last_stop(stops, result.scores)),
    }


def _compared(record: Record, side: Side, task: Task) -> Table:
    """Return a compared run's detections that reach its threshold, and its true positives under it."""
    judged = judge_split([record], [side.results[record.id]])
    is_kept = judged.found.scores >= side.threshold
    shown = (is_kept & (judged.kinds != IGNORED)) | (judged.kinds == TRUE)
    return _detections(judged, shown, task) | table(isKept=is_kept[shown])


def _detections(judged: Judged, shown: np.ndarray | slice, task: Task) -> Table:
    found = judged.found[shown]
    return _drawn(found, task) | table(
        score=found.scores.round(3), kind=judged.kinds[shown], target=judged.target[shown]
    )


def _drawn(objects: Instances, task: Task) -> Table:
    """Return what the page draws of each object: its class, its box, and its mask or rotated box."""
    drawn = table(label=objects.labels, box=_rounded(objects.boxes))
    if objects.corners is not None:
        drawn["outline"] = _rounded(objects.corners[:, None])
    elif task == "masks" and objects.shapes is not None:
        drawn["outline"] = [
            shape and [_rounded(part) for part in outlines(shape, max(0.75, OUTLINE_TOLERANCE * side))]
            for shape, side in zip(objects.shapes, _sides(objects), strict=True)
        ]
    return drawn


def _sides(objects: Instances) -> np.ndarray:
    return np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1).clip(min=1))


def _rounded(coordinates: np.ndarray) -> list[Any]:
    return coordinates.astype(float).round(1).tolist()
