"""Hugging Face's image folders: `metadata.jsonl`, with a line for each image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import yaml

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import flag, number, peek, read_lines
from frcnn.data.discovery.folder import Folder, ancestors, name, parent
from frcnn.data.formats.class_lists import find_class_lists, read_class_list
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, reporting
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.sources import files_like
from frcnn.data.images.decoding import read_header
from frcnn.data.problems import BadFile, Problem

SIGNATURE = re.compile(r'\A(?=.*?file_name"\s*:).*?"(bbox|bboxes|boxes)"\s*:', re.DOTALL)
CARD = "README.md"
BOX_KEYS = ("bbox", "bboxes", "boxes")
CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "class", "classes", "category_id")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    name_files = defaultdict(list)  # the class lists and dataset cards in each folder
    for path in [*find_class_lists(folder), *(card for card in folder.files(".md") if name(card) == CARD)]:
        name_files[parent(path)].append(path)
    return per_dataset_sources(folder, files_like(folder, SIGNATURE, ".jsonl"), partial(_parse, name_files))


def _parse(name_files: Mapping[str, list[str]], path: str, found: Annotations) -> Iterator[ListedImage]:
    images, names = (
        [],
        _class_names([file for place in ancestors(path) for file in name_files.get(place, ())]),
    )
    for line_number, line in read_lines(path):
        with reporting(found.problems, f"{path}, line {line_number}"):
            row = json.loads(line)
            labels = [
                _label(each, names) for each in _objects(row.get("objects", row.get("annotations", row)))
            ]
            key = next((key for key in row if key.endswith("file_name")), "file_name")
            images.append(ListedImage(str(row.get("file_name") or row[key]), labels))
    used = {label.name for image in images for label in image.labels}
    if not names and used and all(map(str.isdecimal, used)):
        names = {int(each): each for each in sorted(used, key=int)}
        found.problems.append(
            Problem(
                path,
                "has no class names",
                "The class numbers are used as names. To name them, set data.rename.",
            )
        )
    found.declare(path, names, ())
    if as_corners := _are_corners(parent(path), images):
        action = "The boxes were read as left, top, right and bottom."
        found.problems.append(
            Problem(path, "its boxes do not fit the images as x, y, width and height", action)
        )
    for image in images:
        yield image if as_corners else image._replace(labels=[_from_size(label) for label in image.labels])


def _objects(objects: Any) -> list[dict[str, Any]]:
    """Return an image's objects, which the file gives as a list of objects or as one list for each field."""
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
    """Return a label whose box holds the four values as they were written."""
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


def _are_corners(place: str, images: list[ListedImage]) -> bool:
    """Return whether every box can be two corners, and over a tenth would otherwise leave their image."""
    if not all(
        label.box[0] < label.box[2] and label.box[1] < label.box[3]
        for each in images
        for label in each.labels
    ):
        return False
    outside = []
    for image in images[:200]:
        with suppress(BadFile):
            header = read_header(f"{place}/{image.written}")
            boxes = [_from_size(label).box for label in image.labels]
            outside += [x2 > 1.05 * header.width or y2 > 1.05 * header.height for _, _, x2, y2 in boxes]
    return sum(outside) > len(outside) / 10


def _class_names(files: Sequence[str]) -> dict[int, str]:
    """Return the names in the nearest class list, or else those of the dataset card's only `class_label`."""
    if lists := [path for path in files if name(path) != CARD]:
        return read_class_list(max(lists, key=len))
    for card in sorted(files):
        with suppress(yaml.YAMLError, IndexError, KeyError, TypeError, ValueError):
            (block,) = re.finditer(r"^( *)class_label:\n((?:\1 .*\n|\n)+)", peek(card), re.MULTILINE)
            names = yaml.load(block[2], Loader=yaml.BaseLoader)["names"]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(key): text for key, text in pairs}
    return {}


FORMAT = Format("huggingface", (".jsonl",), SIGNATURE, find_sources)
