"""COCO: one JSON file for each split, as the official release, Roboflow and CVAT lay it out."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import flag, number, optional_number, peek, read_json
from frcnn.data.discovery.folder import Folder, name, parent, stem
from frcnn.data.discovery.pairing import find_images, moved_from
from frcnn.data.discovery.roles import role
from frcnn.data.formats.entries import (
    EXPORT_AGAIN,
    Annotations,
    Files,
    Format,
    ImageEntry,
    Label,
    Prelabelled,
    SplitSource,
)
from frcnn.data.formats.shapes import rectangle
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box, ImageId

COCO_NAME = re.compile(r"instances_.*|.*\.coco", re.IGNORECASE)
COCO_CONTENT = re.compile(r'"(images|annotations)"\s*:\s*\[\s*\{|"supercategory"')
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
Row = dict[str, Any]


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    every = folder.files(".json")
    files = [path for path in every if _is_coco(path)]
    # Beside a COCO file, one that is named for a split is that split, so that its damage is reported.
    places = set(map(parent, files))
    files += [
        path
        for path in every
        if parent(path) in places and role(stem(path)) and path not in files and not _is_list(path)
    ]
    detection = [path for path in files if not name(path).startswith(OTHER_TASKS)] or files
    short_names = Counter(_short_name(folder, path) for path in files)
    sources = []
    for path, own_role in folder.file_roles(files).items():
        short = _short_name(folder, path)
        sources.append(
            SplitSource(
                short if short_names[short] == 1 else folder.relative(path),
                own_role,
                partial(_read, folder, path, own_role),
                aliases=(short, stem(path), name(path), path),
                on_request=path not in detection,
            )
        )
    return sources


def _is_coco(path: str) -> bool:
    return bool(COCO_NAME.fullmatch(stem(path)) or COCO_CONTENT.search(peek(path))) and not _is_list(path)


def _is_list(path: str) -> bool:
    """Such as a file of results, whatever it is called."""
    return peek(path).lstrip().startswith("[")


def _short_name(folder: Folder, path: str) -> str:
    if stem(path).startswith("_annotations"):
        return folder.relative(parent(path)) or "all"
    return stem(path).removeprefix("instances_")


def _read(folder: Folder, path: str, own_role: str | None) -> Annotations:
    found = Annotations()
    try:
        document = read_json(path, _without_masks)
        images, rows, categories = (_table(document, key) for key in ("images", "annotations", "categories"))
        used = {as_id(row.get("category_id")) for row in rows}
        names = _class_names(categories, used)
        labels: dict[ImageId, list[Label]] = {as_id(image.get("id")): [] for image in images}
        if len(labels) < len(images):
            twice = Counter(as_id(image.get("id")) for image in images).most_common(1)[0][0]
            raise BadFile(f"two images have the id {twice}", EXPORT_AGAIN)
        for row in rows:
            try:
                if (image_id := as_id(row.get("image_id"))) not in labels:
                    raise BadFile(f"image_id {image_id} is not among the images", EXPORT_AGAIN)
                labels[image_id].append(_label(row, names))
            except BadFile as error:
                found.problems.append(error.at(f"{path}, annotation {row.get('id')}"))
        _refuse_corners([label for own in labels.values() for label in own])
        normalised = _is_normalised([label.box for own in labels.values() for label in own])
    except BadFile as error:
        return Annotations(problems=[error.at(path)])
    if normalised:
        action = "They were read as fractions of the image: left, top, width and height."
        found.problems.append(Problem(path, "has no box beyond the first pixel", action))
    found.declare(path, names, used)

    written = [
        str(image.get("file_name") or image.get("coco_url") or "").replace("\\", "/") for image in images
    ]
    files = find_images(folder, path, written, own_role, found.problems)
    for image, file_name in zip(images, written, strict=True):
        source, image_id = f"{path}, image {file_name or image.get('id')}", as_id(image.get("id"))
        try:
            if isinstance(file := files[file_name], BadFile):
                raise file
            height, width = (round(number(image.get(key) or 0, key)) for key in ("height", "width"))
        except BadFile as error:
            found.problems.append(error.at(source))
            continue
        size, own = (height, width) if height > 0 and width > 0 else None, labels[image_id]
        if normalised:
            x, y = (width, height) if size else (1, 1)
            own = [Label(each.name, _scaled(each.box, x, y), crowd=each.crowd) for each in own]
        moved = moved_from(file_name, file)
        found.entries.append(ImageEntry(image_id, source, file, size, own, normalised and not size, moved))
    return found


def _label(row: Row, names: dict[int, str]) -> Label:
    category = as_id(row.get("category_id"))
    if category not in names:
        raise BadFile(f"category_id {category} is not among the categories", EXPORT_AGAIN)
    box, attributes = corners(row.get("bbox")), row.get("attributes")
    if row.get("bbox_mode") == 0:  # Detectron2's XYXY_ABS
        box = box[0], box[1], box[2] - box[0], box[3] - box[1]
    # CVAT gives a turned rectangle as it was before the turn. A mask's box is already around the mask.
    turned = isinstance(attributes, dict) and attributes.get("rotation") and not row.get("segmentation")
    area = number(row["area"], "area") if row.get("area") else None
    label = Label(names[int(category)], box, False, flag(row.get("iscrowd")), area)
    if turned:
        upright = rectangle(label.name, box, optional_number(row["attributes"]["rotation"]))
        return label._replace(box=upright.box, shape=upright.shape)
    return label


def _refuse_corners(labels: Sequence[Label]) -> None:
    """The areas tell, where most are exactly those of the four numbers taken as corners."""

    def tells(label: Label) -> bool:
        x1, y1, x2, y2 = label.box
        width, height = x2 - 2 * x1, y2 - 2 * y1
        close = partial(math.isclose, label.area or 0, rel_tol=1e-3)
        return min(width, height) > 0 and close(width * height) and not close((x2 - x1) * (y2 - y1))

    if 2 * sum(map(tells, labels[:1000])) > len(labels[:1000]):
        raise BadFile(
            "its areas show that each bbox is two corners", "Convert them to [left, top, width, height]."
        )


def _is_normalised(boxes: Sequence[Box]) -> bool:
    values = (value for x1, y1, x2, y2 in boxes for value in (x1, y1, x2 - x1, y2 - y1))
    if any(value > 1.02 for value in values) or all(value.is_integer() for box in boxes for value in box):
        return False
    if sum(max(box) > 1.02 for box in boxes) > len(boxes) / 50:
        raise BadFile(
            "its boxes are fractions of the image, and do not fit it as left, top, width and height",
            "If x and y are the centre, convert each bbox to [left, top, width, height] in pixels.",
        )
    return True


def _scaled(box: Box, x: float, y: float) -> Box:
    return box[0] * x, box[1] * y, box[2] * x, box[3] * y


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


def _table(document: Any, key: str) -> list[Row]:
    rows = document.get(key) if isinstance(document, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadFile(f"has no list of '{key}', so it is not a COCO detection file", EXPORT_AGAIN)
    return rows


def _without_masks(row: Row) -> Row:
    """Drops masks while parsing, as they are most of the file. Polygons give a missing box."""
    polygons = row.get("segmentation")
    if polygons:
        row["segmentation"] = True
    if polygons and not row.get("bbox") and isinstance(polygons, list):
        points = [
            number(value, "a polygon value") for part in polygons if isinstance(part, list) for value in part
        ]
        if len(points) >= 4:
            xs, ys = points[0::2], points[1::2]
            row["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return row


def _class_names(categories: list[Row], used: set[ImageId]) -> dict[int, str]:
    """The name of each category id, in order of id."""
    # Roboflow adds a category without objects, as the parent of the real ones.
    parents = {str(row.get("supercategory")) for row in categories}
    names: dict[Any, str] = {}
    for row in categories:
        category = as_id(row.get("id"))
        class_name = ("" if row.get("name") is None else str(row["name"]).strip()) or str(category)
        if not isinstance(category, int) or names.get(category, class_name) != class_name:
            raise BadFile(f"the category id {category!r} is not a whole number of its own", EXPORT_AGAIN)
        if category in used or not (row.get("supercategory") == "none" and class_name in parents):
            names[category] = class_name
    # One name is one class, unless the file puts it in two groups, as the mouse of "animal" and "electronic".
    groups = defaultdict(set)
    for row in categories:
        if (own := names.get(as_id(row.get("id")))) and row.get("supercategory") not in (
            None,
            "",
            "none",
            own,
        ):
            groups[own].add(str(row["supercategory"]))
    return {
        category: f"{class_name} ({category})" if len(groups[class_name]) > 1 else class_name
        for category, class_name in sorted(names.items())
    }


def write(images: Sequence[Prelabelled], classes: Sequence[str]) -> Files:
    """Laid out as CVAT does. Ids start at 1, as it takes the category 0 for none."""
    ids = {class_name: category for category, class_name in enumerate(classes, start=1)}
    rows: list[Row] = []
    for image_id, image in enumerate(images, start=1):
        for class_name, (x1, y1, x2, y2), score in image.rows(classes):
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            row: Row = {"id": len(rows) + 1, "image_id": image_id, "category_id": ids[class_name]}
            row |= {"bbox": [x1, y1, width, height], "area": round(width * height, 2)}
            rows.append(row | {"segmentation": [], "iscrowd": 0, "score": score})
    document = {
        "info": {},
        "licenses": [],
        "categories": [{"id": category, "name": each, "supercategory": ""} for each, category in ids.items()],
        "images": [
            {"id": image_id, "file_name": image.name, "height": image.height, "width": image.width}
            for image_id, image in enumerate(images, start=1)
        ],
        "annotations": rows,
    }
    yield "annotations/instances_default.json", json.dumps(document)


FORMAT = Format("coco", (".json",), COCO_CONTENT, find_sources, write)
