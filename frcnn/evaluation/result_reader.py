"""Reading detections from any program: VOC or DOTA result files, or a COCO results file."""

import json
import logging
import os
import re
from array import array
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

import numpy as np

from frcnn.config.fields import Task
from frcnn.data.discovery.files import MAX_JSON_BYTES, number, read_text
from frcnn.data.discovery.folder import fold, name, stem
from frcnn.data.formats.coco_rows import as_id, corners
from frcnn.data.problems import BadFile
from frcnn.data.records import Box, ImageId, Record, Split
from frcnn.evaluation.categories import Category, labels_of
from frcnn.evaluation.result_files import class_file_names, label_frame_size
from frcnn.evaluation.result_shapes import SHAPE_KEYS, box_around, rotated_box, shape_of
from frcnn.structures.instances import Instances
from frcnn.structures.shapes import Shape, shape_column
from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
CHUNK = 1 << 24  # characters read at once; one detection, including its mask, must fit in half of them
LIST_START = re.compile(r"\s*\[\s*(?:(?P<object>\{)|\]\s*$)")
LIST_NEXT = re.compile(r"\s*(?:,\s*(?P<object>\{)|\]\s*$)")
SHAPE_NAMES = {"masks": "masks", "rotated": "rotated boxes"}


class _Rows:
    """Collects detections at 56 bytes each. As dictionaries, millions of them would fill the memory."""

    def __init__(self, records: Sequence[Record], task: Task) -> None:
        self.records, self.values = records, array("d")  # image, class, score, x1, y1, x2, y2
        self.task, self.shapes = task, list[Shape]()  # either each detection has a shape, or none has
        self.upright: set[int] = set()  # the images whose boxes already have the EXIF rotation applied
        self.index: dict[ImageId, int] = {}  # by image id, and by file name or number unless that is an id
        for position, record in enumerate(records):
            if str(record.id).isdecimal():
                self.index[int(record.id)] = position
            if record.path:
                self.index[name(record.path)] = self.index[as_id(stem(record.path))] = position
        self.index |= {as_id(record.id): position for position, record in enumerate(records)}

    def image(self, written: object) -> int:
        if (position := self.index.get(as_id(written))) is None:
            raise BadFile(
                f"the image {written!r} is not in the scored split", "Choose the right split with data.val."
            )
        return position

    def size(self, image: int) -> tuple[int, int]:
        """Return the height and width of an image, as the result file sees it."""
        record = self.records[image]
        return (record.height, record.width) if image in self.upright else label_frame_size(record)

    def add(self, image: int, label: int, score: float, box: Box, shape: Shape | None = None) -> None:
        if self.task != "boxes" and self.values and bool(shape) != bool(self.shapes):
            raise BadFile(
                f"only some of the detections have {SHAPE_NAMES[self.task]}",
                "Add the missing ones, or score only the upright boxes with task=boxes.",
            )
        self.values.extend((image, label, score, *box))
        if shape:
            self.shapes.append(shape)

    def results(self) -> list[Instances]:
        table = np.frombuffer(self.values).reshape(-1, 7)
        images = table[:, 0].astype(np.int64)
        ends = np.bincount(images, minlength=len(self.records)).cumsum()
        results, shapes = [], {}
        if len(self.shapes) < len(table) and self.task != "boxes":
            log.warning("The detections have no %s, so only their boxes are scored.", SHAPE_NAMES[self.task])
        elif self.task == "masks":
            shapes["shapes"] = shape_column(self.shapes)
        elif self.task == "rotated":
            shapes["corners"] = np.array([each.points for each in shape_column(self.shapes)]).reshape(
                -1, 4, 2
            )
        for position, own in enumerate(np.split(np.argsort(images, kind="stable"), ends[:-1])):
            record = self.records[position]
            found = Instances(
                boxes=table[own, 3:], scores=table[own, 2], labels=table[own, 1].astype(np.int64)
            ).replace(**{field: column[own] for field, column in shapes.items()})
            if record.labelled_as_stored and position not in self.upright:
                found = found.transformed(record.from_label_frame)
            results.append(found)
        return results


def read_results(
    path: Path, split: Split, classes: Sequence[str], numbering: str | None = None, task: Task = "boxes"
) -> list[Instances]:
    """Return the detections for each of the split's records, with the shapes that `task` scores.

    `numbering` is the value of --category-ids.
    """
    if not path.exists():
        raise UserError(f"--detections: {path} does not exist.")
    if path.is_dir() or (path.suffix.lower() == ".txt" and not _holds_json_list(path)):
        return _read_devkit(path, split, classes, task)
    results, categories = _read_coco(path, split, task)
    try:
        labels = labels_of(categories, results, split, classes, numbering)
    except BadFile as error:
        raise UserError(f"{path}: {error}") from error
    for position, result in enumerate(results):
        own = labels[result.labels]
        results[position] = result.replace(labels=own)[own >= 0]
    return results


def _read_coco(path: Path, split: Split, task: Task) -> tuple[list[Instances], list[Category]]:
    """Return the detections of each record, and the file's categories, which the labels are indices into."""
    rows, categories = _Rows(split.records, task), dict[Category, int]()
    files = {os.path.normpath(record.path): i for i, record in enumerate(split.records) if record.path}

    try:
        for row in _json_objects(path):
            try:
                if (image := files.get(str(row.get("file_name")))) is None:
                    image = rows.image(row.get("image_id"))
                else:  # `predict` wrote this row; it numbers the images in its own way, but gives their paths
                    rows.upright.add(image)
                category = as_id(row.get("category_id")), str(row.get("category_name") or "")
                code = categories.setdefault(category, len(categories))
                if task == "boxes" and not rows.values:
                    _mention_shapes(row, path)
                shape = None if task == "boxes" else shape_of(row, task, rows.size(image))
                bbox = row.get("bbox")
                box = box_around(shape, rows.size(image)) if shape and not bbox else corners(bbox)
                rows.add(image, code, number(row.get("score"), "score"), box, shape)
            except BadFile as error:
                raise UserError(f"{path}, detection {len(rows.values) // 7 + 1}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: malformed JSON after {len(rows.values) // 7} detections. Export it again, as UTF-8."
        ) from error
    return rows.results(), list(categories)


def _mention_shapes(row: dict[str, Any], path: Path) -> None:
    for task, keys in SHAPE_KEYS.items():
        if any(map(row.get, keys)):
            log.info("%s holds %s. To score them, add task=%s.", path, SHAPE_NAMES[task], task)


def _open_text(path: Path, errors: str = "strict") -> TextIO:
    with path.open("rb") as start:
        encoding = "utf-16" if start.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
    return path.open(encoding=encoding, errors=errors)


def _holds_json_list(path: Path) -> bool:
    with _open_text(path, errors="replace") as file:
        return bool(LIST_START.match(file.read(CHUNK)))


def _json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON list one at a time, because the file may be gigabytes long."""
    with _open_text(path) as file:
        text, decode = file.read(CHUNK), json.JSONDecoder().raw_decode
        if not (before := LIST_START.match(text)):
            raise UserError(
                f"{path} is not a list of detections. Give COCO results, or VOC or DOTA result files."
            )
        while before["object"]:
            row, end = decode(text, before.start("object"))
            yield row
            if len(text) - end < CHUNK // 2 and (more := file.read(CHUNK)):
                text, end = text[end:] + more, 0
            if not (before := LIST_NEXT.match(text, end)):
                raise ValueError("neither an object nor the end of the list")


def _read_devkit(source: Path, split: Split, classes: Sequence[str], task: Task) -> list[Instances]:
    rows = _Rows(split.records, task)
    for label, path in sorted(_devkit_files(source, split, classes).items()):
        line_number, is_dota = 0, path.name.lower().startswith("task1_")
        try:
            for line_number, line in enumerate(read_text(path, MAX_JSON_BYTES).splitlines(), start=1):  # noqa: B007
                if line.strip():
                    (_add_dota_line if is_dota else _add_voc_line)(rows, label, line)
        except BadFile as error:
            raise UserError(f"{path}{f', line {line_number}' * (line_number > 0)}: {error}") from error
    return rows.results()


def _add_voc_line(rows: _Rows, label: int, line: str) -> None:
    if len(words := line.rsplit(maxsplit=5)) != 6:
        raise BadFile("does not have six values", "Write 'id score xmin ymin xmax ymax'.")
    score, x1, y1, x2, y2 = [number(word, "a value") for word in words[1:]]
    rows.add(rows.image(words[0]), label, score, (x1 - 1, y1 - 1, x2, y2))


def _add_dota_line(rows: _Rows, label: int, line: str) -> None:
    if len(words := line.rsplit(maxsplit=9)) != 10:
        raise BadFile("does not have ten values", "Write 'id score x1 y1 x2 y2 x3 y3 x4 y4'.")
    image, shape = rows.image(words[0]), rotated_box(words[2:])
    box = box_around(shape, rows.size(image))
    rows.add(image, label, number(words[1], "the score"), box, shape if rows.task == "rotated" else None)


def _devkit_files(source: Path, split: Split, classes: Sequence[str]) -> dict[int, Path]:
    """Return the VOC or DOTA result file of each class, by class index. `source` is a folder or one file.

    A file's name must match a class name exactly, or when case and separators are ignored.
    """
    exact = {text: label for label, text in enumerate(class_file_names(classes))}
    alike: dict[str, int | None] = {}
    for label, text in enumerate(classes):
        alike[_letters(text)] = None if _letters(text) in alike else label
    voc_prefix = rf"^(comp\d+_(.*?_)??)?det_({re.escape(name(split.name))}|[^_]+)_"
    prefix = re.compile(f"{voc_prefix}|^task1_", re.IGNORECASE)

    files: dict[int, Path] = {}
    unused = []
    for path in sorted(source.glob("[!.]*.[tT][xX][tT]")) if source.is_dir() else [source]:
        names = [path.stem, prefix.sub("", path.stem)]
        guesses = [*map(exact.get, names), *(alike.get(_letters(unquote(text))) for text in names)]
        found = next((guess for guess in guesses if guess is not None), None)
        if found in files:
            raise UserError(f"{files[found]} and {path} both hold '{classes[found]}'. Move one of them away.")
        if found is not None:
            files[found] = path
        elif path.stat().st_size:
            unused.append(path.name)

    if not files:
        example = f"comp4_det_test_{next(iter(exact), 'CLASS')}.txt"
        cause = "holds no result file for any class" if source.is_dir() else "is not named after a class"
        raise UserError(f"{source} {cause}. Name the files like {example}.")
    present = {label for record in split.records for label in record.objects.labels.tolist()}
    lacking = ", ".join(f"'{classes[label]}'" for label in sorted(present - files.keys()))
    if lacking and unused:
        raise UserError(
            f"{source} has no file for {lacking}, and no class matches {', '.join(unused)}. "
            "Name each file after its class, or move it away."
        )
    if lacking:
        log.warning("%s has no results for these classes, which score 0: %s", source, lacking)
    if unused:
        log.warning(
            "These files match no class of the dataset, so they are not scored: %s", ", ".join(unused)
        )
    return files


def _letters(text: str) -> str:
    """Return the text without case and separators, so that `Traffic light` matches `traffic_light`."""
    return re.sub(r'[\s_/\\:*?"<>|-]', "", fold(text))
