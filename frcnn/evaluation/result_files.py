"""Writing detections: the VOC devkit's result files, and COCO's results JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from frcnn.data.discovery.folder import fold, name
from frcnn.data.records import Split
from frcnn.structures.instances import Instances
from frcnn.utils.outputs import shortened

VOC_SHIFT = np.array([1, 1, 0, 0])  # the devkit counts pixels from 1 and includes both ends
ROWS_PER_WRITE = 10_000


def devkit_files(
    split: Split, results: Sequence[Instances], classes: Sequence[str]
) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield the name and the lines of each class's result file, in the VOC devkit's format."""
    labels = np.concatenate([result.labels for result in results])
    scores = np.concatenate([result.scores for result in results])
    boxes = np.concatenate([result.boxes for result in _as_labelled(split, results)])
    images = np.arange(len(results)).repeat([len(result.scores) for result in results])
    ends = np.bincount(labels, minlength=len(classes)).cumsum()

    def lines(own: np.ndarray) -> Iterator[str]:
        for rows in np.array_split(own, 1 + len(own) // ROWS_PER_WRITE):
            columns = (images[rows].tolist(), scores[rows].tolist(), (boxes[rows] + VOC_SHIFT).tolist())
            for image, score, (x1, y1, x2, y2) in zip(*columns, strict=True):
                yield f"{split.records[image].id} {score:.9g} {x1:.4f} {y1:.4f} {x2:.4f} {y2:.4f}\n"

    part = re.sub(r"[^A-Za-z0-9]+", "-", name(split.name))[:32]
    by_class = np.split(np.argsort(labels, kind="stable"), ends[:-1])
    for class_name, own in zip(class_file_names(classes), by_class, strict=True):
        yield f"comp4_det_{part}_{class_name}.txt", lines(own)


def coco_results(split: Split, results: Sequence[Instances], classes: Sequence[str]) -> Iterator[str]:
    """Yield the text of a COCO results file, one image at a time."""
    separator = ""
    yield "["
    for record, result in zip(split.records, _as_labelled(split, results), strict=True):
        if rows := [{"image_id": record.id} | row for row in coco_rows(result, split.category_ids, classes)]:
            yield separator + json.dumps(rows, separators=(",", ":"))[1:-1]
            separator = ",\n"
    yield "]\n"


def coco_rows(result: Instances, category_ids: Sequence[int], classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return one image's detections as the rows of a COCO results file, without the image id."""
    xywh = np.hstack([result.boxes[:, :2], result.boxes[:, 2:] - result.boxes[:, :2]], dtype=float).round(4)
    return [
        {"category_id": category_ids[label], "category_name": classes[label], "bbox": box, "score": score}
        for box, score, label in zip(
            xywh.tolist(), result.scores.tolist(), result.labels.tolist(), strict=True
        )
    ]


def class_file_names(classes: Sequence[str]) -> list[str]:
    """Return the class names in a form that is safe in file names, and distinct if case is ignored."""
    names, first = [], dict[str, int]()
    for label, text in enumerate(classes):
        safe = re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda found: quote(found[0], safe=""), text)
        safe = shortened(safe[:60].encode(errors="replace").decode())
        names.append(safe if first.setdefault(fold(safe), label) == label else f"{safe}~{label}")
    return names


def _as_labelled(split: Split, results: Sequence[Instances]) -> Iterator[Instances]:
    """Yield the results in the coordinates of the label file, which may ignore the EXIF rotation."""
    for record, result in zip(split.records, results, strict=True):
        yield result.transformed(record.from_label_frame.inverse()) if record.labelled_as_stored else result
