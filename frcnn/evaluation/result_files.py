"""Writing detections: the result files of the VOC and DOTA devkits, and COCO's results JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from frcnn.data.discovery.folder import fold, name
from frcnn.data.records import Record, Split
from frcnn.evaluation.overlap import xywh
from frcnn.structures import rle, rotated
from frcnn.structures.geometry import Size
from frcnn.structures.instances import Instances
from frcnn.structures.masks import to_rle
from frcnn.utils.outputs import shortened

VOC_SHIFT = np.array([1, 1, 0, 0])  # the devkit counts pixels from 1 and includes both ends
ROWS_PER_WRITE = 10_000


def devkit_files(
    split: Split, results: Sequence[Instances], classes: Sequence[str]
) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield the name and the lines of each class's result file, in VOC's format or else in DOTA's."""
    labels = np.concatenate([result.labels for result in results])
    scores = np.concatenate([result.scores for result in results])
    if results[0].corners is None:
        start = "comp4_det_" + re.sub(r"[^A-Za-z0-9]+", "-", name(split.name))[:32]
        points = np.concatenate([result.boxes for result in _as_labelled(split, results)]) + VOC_SHIFT
    else:
        start = "Task1"
        points = np.concatenate([result.corners.reshape(-1, 8) for result in _as_labelled(split, results)])
    line = "%s %.9g" + " %.4f" * points.shape[1] + "\n"
    images = np.arange(len(results)).repeat([len(result.scores) for result in results])
    ends = np.bincount(labels, minlength=len(classes)).cumsum()

    def lines(own: np.ndarray) -> Iterator[str]:
        for rows in np.array_split(own, 1 + len(own) // ROWS_PER_WRITE):
            columns = (images[rows].tolist(), scores[rows].tolist(), points[rows].tolist())
            for image, score, numbers in zip(*columns, strict=True):
                yield line % (split.records[image].id, score, *numbers)

    by_class = np.split(np.argsort(labels, kind="stable"), ends[:-1])
    for class_name, own in zip(class_file_names(classes), by_class, strict=True):
        yield f"{start}_{class_name}.txt", lines(own)


def coco_results(split: Split, results: Sequence[Instances], classes: Sequence[str]) -> Iterator[str]:
    """Yield the text of a COCO results file, one image at a time."""
    separator = ""
    yield "["
    for record, result in zip(split.records, _as_labelled(split, results), strict=True):
        fields = coco_rows(result, split.category_ids, classes, label_frame_size(record))
        if rows := [{"image_id": record.id} | row for row in fields]:
            yield separator + json.dumps(rows, separators=(",", ":"))[1:-1]
            separator = ",\n"
    yield "]\n"


def coco_rows(
    result: Instances, category_ids: Sequence[int], classes: Sequence[str], image_size: Size | None = None
) -> list[dict[str, Any]]:
    """Return one image's detections as the rows of a COCO results file, without the image id.

    A mask adds `segmentation`, as an RLE of the whole image, and `area`. A rotated box adds `corners` and
    `area`. `image_size` is the image's height and width, which only masks need.
    """
    columns = {
        "category_id": [category_ids[label] for label in result.labels.tolist()],
        "category_name": [classes[label] for label in result.labels.tolist()],
        "bbox": xywh(result.boxes).round(4).tolist(),
        "score": result.scores.tolist(),
    }
    if result.corners is not None:
        corners = np.array(result.corners, float)
        areas = rotated.area(torch.from_numpy(corners)).numpy()
        columns |= {"corners": corners.round(4).tolist(), "area": areas.round(2).tolist()}
    elif result.shapes is not None:
        assert image_size, "masks need the size of their image"
        masks = [to_rle(mask, image_size) for mask in result.shapes]
        columns |= {"segmentation": masks, "area": list(map(rle.area, masks))}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def label_frame_size(record: Record) -> Size:
    """Return an image's height and width as its label file sees it, perhaps before EXIF rotation."""
    size = record.height, record.width
    return size[::-1] if record.labelled_as_stored and record.orientation > 4 else size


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
