"""Detections on disk: the VOC devkit's result files, and COCO's results JSON."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from frcnn.data.files import number, read_json, read_lines
from frcnn.data.folder import fold, name, stem
from frcnn.data.formats.coco import as_id, corners
from frcnn.data.formats.entries import Box
from frcnn.data.problems import BadFile
from frcnn.data.records import ImageId, Split
from frcnn.errors import UserError
from frcnn.evaluation.results import Result

Row = tuple[int, int, float, Box]  # image index, label, score, box
VOC_SHIFT = np.array([1, 1, 0, 0])  # the devkit counts pixels from 1 and includes both ends
DEVKIT_NAME = re.compile(r"comp\d+_(.*_)?det_[^_]+_(?P<class>.+)")


def write_devkit_files(folder: Path, split: Split, results: Sequence[Result], classes: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    part = re.sub(r"[^A-Za-z0-9]+", "-", name(split.name))
    for label, class_name in enumerate(_file_names(classes)):
        with (folder / f"comp4_det_{part}_{class_name}.txt").open("w", encoding="utf-8") as file:
            for record, result in zip(split.records, results, strict=True):
                own = result.labels == label
                for box, score in zip(result.boxes[own] + VOC_SHIFT, result.scores[own], strict=True):
                    file.write(f"{record.id} {score:.9g} {' '.join(f'{value:.4f}' for value in box)}\n")


def write_coco_results(path: Path, split: Split, results: Sequence[Result]) -> None:
    rows = [
        {"image_id": record.id} | row
        for record, result in zip(split.records, results, strict=True)
        for row in coco_rows(result, split.category_ids)
    ]
    path.write_text(json.dumps(rows))


def coco_rows(result: Result, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    return [
        {
            "category_id": category_ids[label],
            "bbox": [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": score,
        }
        for (x1, y1, x2, y2), score, label in zip(*(column.tolist() for column in result), strict=True)
    ]


def read_results(path: Path, split: Split, classes: Sequence[str]) -> list[Result]:
    """A folder of devkit files, or a COCO results file."""
    if not path.exists():
        raise UserError(f"--detections: {path} does not exist.")
    images = _image_index(split)
    rows = _read_devkit(path, images, classes) if path.is_dir() else _read_coco(path, images, split, classes)
    by_image: list[list[tuple[float, ...]]] = [[] for _ in split.records]
    for image, label, score, box in rows:
        by_image[image].append((*box, score, label))
    tables = (np.array(image_rows, np.float64).reshape(-1, 6) for image_rows in by_image)
    return [Result(table[:, :4], table[:, 4], table[:, 5].astype(np.int64)) for table in tables]


def _file_names(classes: Sequence[str]) -> list[str]:
    """Class names that are safe in a file name and distinct on a disk that ignores case."""
    safe = [
        re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda found: quote(found[0], safe=""), text)[:60]
        for text in classes
    ]
    folded = [fold(text) for text in safe]
    return [text if folded.index(fold(text)) == i else f"{text}~{i}" for i, text in enumerate(safe)]


def _image_index(split: Split) -> dict[ImageId, int]:
    """Each image under its id and, where that is free, under its file name or its id as a number."""
    index: dict[ImageId, int] = {}
    for position, record in enumerate(split.records):
        if str(record.id).isdecimal():
            index[int(record.id)] = position
        if record.path:
            index[name(record.path)] = index[as_id(stem(record.path))] = position
    return index | {as_id(record.id): position for position, record in enumerate(split.records)}


def _find_image(written: object, images: dict[ImageId, int]) -> int:
    if as_id(written) not in images:
        raise BadFile(
            f"the image {written!r} is not in the scored split", "Name the right one with data.val."
        )
    return images[as_id(written)]


def _read_coco(path: Path, images: dict[ImageId, int], split: Split, classes: Sequence[str]) -> Iterator[Row]:
    """`predict` adds names, which win: its ids are of the training data and of its own inputs."""
    labels: dict[ImageId, int] = {category: label for label, category in enumerate(split.category_ids)}
    ids_by_name = dict(zip(classes, split.category_ids, strict=True))
    files = {
        os.path.normpath(record.path): position
        for position, record in enumerate(split.records)
        if record.path
    }
    where = ""
    try:
        rows = read_json(path)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise BadFile("is not a list of detections", "Give COCO results, or a folder of devkit files.")
        for position, row in enumerate(rows, start=1):
            where = f", detection {position}"
            category = ids_by_name.get(str(row.get("category_name")), as_id(row.get("category_id")))
            if category not in labels:
                raise BadFile(f"category_id {category} is not in the dataset", "Use the dataset's own ids.")
            image = files.get(str(row.get("file_name")))
            image = _find_image(row.get("image_id"), images) if image is None else image
            yield image, labels[category], number(row.get("score"), "score"), corners(row.get("bbox"))
    except BadFile as error:
        raise UserError(f"{path}{where}: {error}") from error


def _read_devkit(folder: Path, images: dict[ImageId, int], classes: Sequence[str]) -> Iterator[Row]:
    for label, path in sorted(_devkit_files(folder, classes).items()):
        where = ""
        try:
            for line_number, line in read_lines(path):
                where = f", line {line_number}"
                image, *values = line.rsplit(maxsplit=5)
                if len(values) != 5:
                    raise BadFile("does not have six values", "Write 'id score xmin ymin xmax ymax'.")
                score, x1, y1, x2, y2 = (number(value, "a value") for value in values)
                yield _find_image(image, images), label, score, (x1 - 1, y1 - 1, x2, y2)
        except BadFile as error:
            raise UserError(f"{path}{where}: {error}") from error


def _devkit_files(folder: Path, classes: Sequence[str]) -> dict[int, Path]:
    """Each class's file. A class that has none has no detections, and other files have no objects to find."""
    labels = {text: label for label, text in enumerate(_file_names(classes))}
    files: dict[int, Path] = {}
    for path in sorted(path for path in folder.glob("*.txt") if not path.name.startswith(".")):
        devkit = DEVKIT_NAME.fullmatch(path.stem)
        label = labels.get(devkit["class"] if devkit else path.stem)
        if label in files:
            raise UserError(f"{files[label]} and {path} both hold '{classes[label]}'. Move one of them away.")
        if label is not None:
            files[label] = path
    if not files:
        example = f"comp4_det_test_{next(iter(labels), 'CLASS')}.txt"
        raise UserError(f"{folder} holds no result file for any class. They have names like {example}.")
    return files
