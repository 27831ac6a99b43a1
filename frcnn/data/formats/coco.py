"""COCO: one JSON file for each split, as the official release, Roboflow and CVAT lay it out."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from frcnn.data.files import flag, number, peek, read_json
from frcnn.data.folder import ROLES, Folder, name, parent, role, stem
from frcnn.data.formats.entries import Box, Entry, Label, Reading, Source
from frcnn.data.problems import BadFile
from frcnn.data.records import ImageId

COCO_NAME = re.compile(r"instances_.*|.*\.coco", re.IGNORECASE)
COCO_CONTENT = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{|"supercategory"')
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
POLYGONS = re.compile(r'"segmentation":\s*\[\s*\[[^"}]*\]')
EMPTY_BOX = re.compile(r'"bbox"\s*:\s*(null|\[\s*\])')
EXPORT_AGAIN = "Fix the file, or export it again."


def find_sources(folder: Folder) -> list[Source]:
    files = [path for path in folder.files(".json") if _is_coco(path)]
    # Beside a COCO file, one that is named for a split is that split, so that its damage is reported.
    places = {parent(path) for path in files}
    files += [
        path
        for path in folder.files(".json")
        if parent(path) in places and path not in files and stem(path).lower() in ROLES
    ]
    detection = [path for path in files if not name(path).startswith(OTHER_TASKS)] or files
    short_names = Counter(_short_name(folder, path) for path in files)
    sources = []
    for path in files:
        short = _short_name(folder, path)
        sources.append(
            Source(
                short if short_names[short] == 1 else folder.relative(path),
                role(folder.relative(path)),
                partial(_read, folder, path),
                aliases=(short, stem(path), name(path), path),
                on_request=path not in detection,
            )
        )
    return sources


def _is_coco(path: str) -> bool:
    """By name or by content. A list is a file of results, whatever it is called."""
    start = peek(path).lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return not start.startswith(b"[") and bool(COCO_NAME.fullmatch(stem(path)) or COCO_CONTENT.search(start))


def _short_name(folder: Folder, path: str) -> str:
    if stem(path).startswith("_annotations"):
        return folder.relative(parent(path)) or "all"
    return stem(path).removeprefix("instances_")


def _read(folder: Folder, path: str) -> Reading:
    reading = Reading()
    try:
        document = read_json(path, _parse)
        images, annotations, categories = (
            _table(document, key) for key in ("images", "annotations", "categories")
        )
        names = _class_names(categories, {as_id(row.get("category_id")) for row in annotations})
        labels: dict[ImageId, list[Label]] = {as_id(image.get("id")): [] for image in images}
        if len(labels) < len(images):
            twice = Counter(as_id(image.get("id")) for image in images).most_common(1)[0][0]
            raise BadFile(f"two images have the id {twice}", EXPORT_AGAIN)
    except BadFile as error:
        reading.problems.append(error.at(path))
        return reading

    reading.categories = {class_name: category for category, class_name in names.items()}
    for row in annotations:
        try:
            image_id, category = as_id(row.get("image_id")), as_id(row.get("category_id"))
            if image_id not in labels:
                raise BadFile(f"image_id {image_id} is not among the images", EXPORT_AGAIN)
            if category not in names:
                raise BadFile(f"category_id {category} is not among the categories", EXPORT_AGAIN)
            area = number(row["area"], "area") if row.get("area") else None
            label = Label(
                names[int(category)], corners(row.get("bbox")), False, flag(row.get("iscrowd")), area
            )
            labels[image_id].append(label)
        except BadFile as error:
            reading.problems.append(error.at(f"{path}, annotation {row.get('id')}"))

    own_role = role(folder.relative(path))
    has_own_folder = own_role is not None and any(
        role(folder.relative(place)) == own_role for place in {parent(image) for image in folder.images}
    )
    for image in images:
        written = str(image.get("file_name") or image.get("coco_url") or "").replace("\\", "/")
        source = f"{path}, image {written or image.get('id')}"
        try:
            file = folder.image_written(path, written, own_role if has_own_folder else None)
            height, width = (round(number(image.get(key) or 0, key)) for key in ("height", "width"))
            size = (height, width) if height > 0 and width > 0 else None
            image_id = as_id(image.get("id"))
            reading.entries.append(Entry(image_id, source, file, size, labels[image_id]))
        except BadFile as error:
            reading.problems.append(error.at(source))
    return reading


def as_id(value: Any) -> ImageId:
    """7, 7.0 and "7" are one id. Any other text stays as it is."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    text = str(value).strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def corners(bbox: Any) -> Box:
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise BadFile("bbox is not [x, y, width, height]", EXPORT_AGAIN)
    x, y, width, height = [number(value, "a bbox value") for value in bbox]
    return x, y, x + width, y + height


def _table(document: Any, key: str) -> list[dict[str, Any]]:
    rows = document.get(key) if isinstance(document, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadFile(f"has no list of '{key}', so it is not a COCO detection file", EXPORT_AGAIN)
    return rows


def _parse(text: str) -> Any:
    """Polygons are most of a file and of its parsing time. Where every object has a box, they are cut out."""
    if text.count('"bbox"') >= text.count('"segmentation"') and not EMPTY_BOX.search(text):
        with suppress(ValueError):  # then the whole text is parsed, for the error's true position
            return json.loads(POLYGONS.sub('"segmentation":[]', text), object_hook=_without_masks)
    return json.loads(text, object_hook=_without_masks)


def _without_masks(row: dict[str, Any]) -> dict[str, Any]:
    """Drops masks while parsing, as they are most of the file. Polygons give a missing box."""
    polygons = row.pop("segmentation", None)
    if polygons and not row.get("bbox") and isinstance(polygons, list):
        points = [
            number(value, "a polygon value") for part in polygons if isinstance(part, list) for value in part
        ]
        if len(points) >= 4:
            xs, ys = points[0::2], points[1::2]
            row["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return row


def _class_names(categories: list[dict[str, Any]], used: set[ImageId]) -> dict[int, str]:
    """The name of each category id, in order of id."""
    # Roboflow adds a category without objects, as the parent of the real ones.
    parents = {str(row.get("supercategory")) for row in categories}
    names: dict[int, str] = {}
    for row in categories:
        category = as_id(row.get("id"))
        class_name = str(row.get("name", category)).strip()
        if not isinstance(category, int) or names.get(category, class_name) != class_name:
            raise BadFile(f"the category id {category!r} is not a whole number of its own", EXPORT_AGAIN)
        if category in used or not (row.get("supercategory") == "none" and class_name in parents):
            names[category] = class_name
    counts = Counter(names.values())
    return {
        category: class_name if counts[class_name] == 1 else f"{class_name} ({category})"
        for category, class_name in sorted(names.items())
    }
