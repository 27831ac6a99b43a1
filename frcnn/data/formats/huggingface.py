"""Hugging Face's image folders: `metadata.jsonl`, with a line for each image."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import yaml

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import flag, number, peek, read_lines
from frcnn.data.discovery.folder import Folder, is_within, name, parent
from frcnn.data.formats.class_lists import find_class_lists, read_class_list
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, files_like, reporting
from frcnn.data.formats.per_dataset import Listed, per_dataset_sources
from frcnn.data.images.decoding import read_header
from frcnn.data.problems import BadFile, Problem

SIGNATURE = re.compile(r'\A(?=.*?file_name"\s*:).*?"(bbox|bboxes|boxes)"\s*:', re.DOTALL)
BOX_KEYS = ("bbox", "bboxes", "boxes")
CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "class", "classes", "category_id")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(folder, files_like(folder, SIGNATURE, ".jsonl"), partial(_parse, folder))


def _parse(folder: Folder, path: str, found: Annotations) -> Iterator[Listed]:
    images, names = [], _class_names(folder, path)
    for line_number, line in read_lines(path):
        with reporting(found.problems, f"{path}, line {line_number}"):
            row = json.loads(line)
            labels = [
                _label(each, names) for each in _objects(row.get("objects", row.get("annotations", row)))
            ]
            key = next((key for key in row if key.endswith("file_name")), "file_name")
            images.append(Listed(str(row.get("file_name") or row[key]), labels))
    used = {label.name for image in images for label in image.labels}
    if not names and used and all(map(str.isdecimal, used)):
        names = {int(each): each for each in sorted(used, key=int)}
        found.problems.append(
            Problem(path, "names no classes", "The numbers were used. data.rename gives names.")
        )
    found.declare(path, names, ())
    if as_corners := _are_corners(parent(path), images):
        action = "They were read as left, top, right and bottom."
        found.problems.append(
            Problem(path, "its boxes do not fit the images as x, y, width and height", action)
        )
    for image in images:
        yield image if as_corners else image._replace(labels=[_from_size(label) for label in image.labels])


def _objects(objects: Any) -> list[dict[str, Any]]:
    """They are a list of objects, or an object of lists."""
    if not isinstance(objects, dict):
        return objects or []
    count = len(next((objects[key] or () for key in BOX_KEYS if key in objects), ()))
    columns = {
        key: objects[key] for key in (*BOX_KEYS, *CLASS_KEYS, "iscrowd") if isinstance(objects.get(key), list)
    }
    if any(len(column) != count for column in columns.values()):
        raise BadFile(f"its lists {' and '.join(columns)} differ in length", "Give each box one class.")
    return [{key: column[index] for key, column in columns.items()} for index in range(count)]


def _label(row: dict[str, Any], names: dict[int, str]) -> Label:
    """With the four values as written."""
    a, b, c, d = (
        number(value, "a bbox value") for value in row[next(filter(row.__contains__, BOX_KEYS), "bbox")]
    )
    category = next((row[key] for key in CLASS_KEYS if row.get(key) is not None), "")
    if isinstance(category, int | float):
        if names and category not in names:
            raise BadFile(
                f"the class {category} is not in the list of {len(names)} names", "Correct the list."
            )
        category = names.get(int(category), int(category))
    return Label(str(category).strip(), (a, b, c, d), crowd=flag(row.get("iscrowd")))


def _from_size(label: Label) -> Label:
    x, y, width, height = label.box
    return label._replace(box=(x, y, x + width, y + height))


def _are_corners(place: str, images: list[Listed]) -> bool:
    """Only if every box could be two corners, and many would otherwise reach out of their image."""
    if not all(
        label.box[0] < label.box[2] and label.box[1] < label.box[3]
        for each in images
        for label in each.labels
    ):
        return False
    outside = []
    for image in images[:200]:
        with suppress(BadFile):
            height, width, *_ = read_header(f"{place}/{image.written}")
            boxes = [_from_size(label).box for label in image.labels]
            outside += [x2 > 1.05 * width or y2 > 1.05 * height for _, _, x2, y2 in boxes]
    return sum(outside) > len(outside) / 10


def _class_names(folder: Folder, path: str) -> dict[int, str]:
    """From the nearest class list, or else from the dataset card's one `class_label`."""
    if lists := [each for each in find_class_lists(folder) if is_within(path, parent(each))]:
        return read_class_list(max(lists, key=len))
    for card in folder.files(".md"):
        if name(card) == "README.md" and is_within(path, parent(card)):
            with suppress(yaml.YAMLError, IndexError, KeyError, TypeError, ValueError):
                (block,) = re.finditer(r"^( *)class_label:\n((?:\1 .*\n|\n)+)", peek(card), re.MULTILINE)
                names = yaml.load(block[2], Loader=yaml.BaseLoader)["names"]
                return {
                    int(key): text
                    for key, text in (names.items() if isinstance(names, dict) else enumerate(names))
                }
    return {}


FORMAT = Format("huggingface", (".jsonl",), SIGNATURE, find_sources)
