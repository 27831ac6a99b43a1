"""The VGG Image Annotator, versions 1 and 2: its JSON export, its project file and its CSV."""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import numbers, optional_number, read_json, read_table
from frcnn.data.discovery.folder import Folder, suffix
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, reporting
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.shapes import around, ellipse, line_or_point
from frcnn.data.formats.sources import files_like
from frcnn.data.problems import BadFile

SIGNATURE = re.compile(
    r'(?i)shape_attributes|"_via_img_metadata"|"regions"\s*:\s*(\[\]|\{\})\s*,\s*"file_attributes"'
)
CLASS_ATTRIBUTE = re.compile(r"(object|region)?[ _-]?(class|label|categor)[a-z]*[ _-]?(name)?", re.IGNORECASE)
ViaRegion = dict[str, Any]


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    files = files_like(folder, SIGNATURE, ".json", ".csv")
    return per_dataset_sources(folder, files, partial(_parse, config.class_attribute))


def _parse(class_attribute: str | None, path: str, found: Annotations) -> Iterator[ListedImage]:
    images = _from_csv(path, found) if suffix(path) == ".csv" else _from_json(path)
    every = [_attributes(region) for _, regions in images for region in regions]
    keys = list(dict.fromkeys(key for own in every for key in own))
    likely = [
        key for key in keys if (key == class_attribute if class_attribute else CLASS_ATTRIBUTE.fullmatch(key))
    ]
    if len(likely) != 1 and keys and (class_attribute or any(len(own) > 1 for own in every)):
        raise BadFile(
            f"has the region attributes {', '.join(keys)}",
            "Set data.class_attribute to the attribute that holds the class.",
        )
    # Some projects have one attribute for each class, and only tick it. Its name is then the class.
    by_key = (
        len(likely) != 1
        and len(keys) > 1
        and len({value for own in every for value in own.values()}) < len(keys)
    )

    def class_of(region: ViaRegion) -> str:
        own = _attributes(region)
        return own.get(likely[0], "") if len(likely) == 1 else "".join(own if by_key else own.values())

    for name, regions in images:
        with reporting(found.problems, f"{path}, image {name}"):
            yield ListedImage(
                name, [_label(class_of(region), region["shape_attributes"]) for region in regions]
            )


def _from_json(path: str) -> list[tuple[str, list[ViaRegion]]]:
    document = read_json(path)
    images = _values(document.get("_via_img_metadata", document) if isinstance(document, dict) else document)
    return [(image["filename"], [each for each in _values(image["regions"]) if each]) for image in images]


def _from_csv(path: str, found: Annotations) -> list[tuple[str, list[ViaRegion]]]:
    (_, header), *rows = read_table(path, SIGNATURE)
    images: dict[str, list[ViaRegion]] = {}
    for line_number, row in rows:
        with reporting(found.problems, f"{path}, line {line_number}"):
            fields = dict(zip((title.lstrip("#").lower() for title in header), row, strict=False))
            regions = images.setdefault(fields["filename"], [])
            if shape := json.loads(fields["region_shape_attributes"] or "{}"):
                attributes = json.loads(fields["region_attributes"] or "{}")
                regions.append({"shape_attributes": shape, "region_attributes": attributes})
    return list(images.items())


def _values(items: Any) -> list[Any]:
    """Return the items of a list, or the values of the dict that version 1 has in its place."""
    return list(items.values() if isinstance(items, dict) else items)


def _attributes(region: ViaRegion) -> dict[str, str]:
    """Return a region's attributes that have a value. The value of a checkbox is its ticked options."""
    texts = {
        key: " ".join(sorted(filter(value.get, value))) if isinstance(value, dict) else str(value).strip()
        for key, value in (region.get("region_attributes") or {}).items()
        if value is not None
    }
    return {key: text for key, text in texts.items() if text}


def _label(name: str, shape: dict[str, Any]) -> Label:
    match shape["name"]:
        case "rect":
            x, y, width, height = numbers(shape, "x", "y", "width", "height")
            return Label(name, (x, y, x + width, y + height))
        case "circle":
            return ellipse(name, *numbers(shape, "cx", "cy", "r", "r"))
        case "ellipse":
            x, y, radius_x, radius_y = numbers(shape, "cx", "cy", "rx", "ry")
            return ellipse(name, x, y, radius_x, radius_y, math.degrees(optional_number(shape.get("theta"))))
        case "polygon":
            return around(name, zip_longest(shape["all_points_x"], shape["all_points_y"]))
    return line_or_point(name, shape["name"])


FORMAT = Format("via", (".json", ".csv"), SIGNATURE, find_sources)
