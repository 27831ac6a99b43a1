"""Label Studio's JSON and JSON-MIN: a list of tasks, with shapes in per cent of the image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import number, numbers, optional_number, read_json
from frcnn.data.discovery.folder import Folder, fold, name, stem, suffix
from frcnn.data.formats.entries import (
    Annotations,
    Files,
    Format,
    Label,
    Prelabelled,
    SplitSource,
    files_like,
    reporting,
)
from frcnn.data.formats.per_dataset import Listed, per_dataset_sources
from frcnn.data.formats.shapes import around, cos_sin, ellipse, no_box
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem

REGION = r'"(from_name|(rectangle|polygon|ellipse|brush)labels|original_width)"\s*:'
# Tasks that hold only predictions are read where there is nothing else.
SIGNATURE = re.compile(
    rf'\A(?=.*?"(annotation_id|annotator|annotations|completions)"\s*:\s*(?!\s|\[\s*\]))(?=.*?"(result|lead_time|annotation_id)").*?{REGION}',
    re.DOTALL,
)
ANY_FILE = re.compile(
    rf'\A\s*\[.*?({REGION}|"(total_annotations|model_version)"\s*:)|{SIGNATURE.pattern}', re.DOTALL
)
UPLOADED = re.compile(r"/data/upload/(?:\d+/)?([^/]+)")
Row = dict[str, Any]


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    files = files_like(folder, ANY_FILE, ".json")
    by_upload_name = defaultdict(list)  # an upload loses its spaces and punctuation
    for image in folder.images if files else ():
        by_upload_name[re.sub(r"[^-\w.]", "", fold(stem(image)).replace(" ", "_"))].append(name(image))
    return per_dataset_sources(folder, files, partial(_parse, folder, by_upload_name))


def _parse(
    folder: Folder, by_upload_name: Mapping[str, list[str]], path: str, found: Annotations
) -> Iterator[Listed]:
    document = read_json(path)
    tasks = _as_tasks(document if isinstance(document, list) else [document])
    key = "annotations" if any(task["annotations"] for task in tasks) else "predictions"
    if key == "predictions" and any(task.get(key) for task in tasks):
        found.problems.append(
            Problem(path, "has predictions and no annotations", "They were read as labels.")
        )
    for index, task in enumerate(tasks, start=1):
        with reporting(found.problems, place := f"{path}, task {task.get('id', index)}"):
            written = _image_path(task["data"], folder, by_upload_name)
            done = [
                each for each in task.get(key) or () if not (each.get("was_cancelled") or each.get("skipped"))
            ]
            if not done:
                found.problems.append(
                    Problem(place, f"{name(written)} was skipped or is not annotated", "Left out.")
                )
                continue
            if len(done) > 1:
                action = "The one marked as ground truth was used, or else the newest."
                found.problems.append(Problem(place, f"has {len(done)} {key}", action))
            best = max(
                done[::-1], key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or "")
            )
            yield Listed(written, [_label(region) for region in _regions(best["result"])], normalised=True)


def _as_tasks(rows: Sequence[Row]) -> list[Row]:
    """JSON-MIN has a row for each annotation, with the task's data and the regions side by side."""
    tasks: dict[object, Row] = {}
    for index, row in enumerate(rows):
        if isinstance(row.get("data"), dict):
            tasks[index,] = row | {"annotations": row.get("annotations") or row.get("completions") or []}
            continue
        task = tasks.setdefault(
            row.get("id", (index,)), {"id": row.get("id", index + 1), "data": row, "annotations": []}
        )
        values = [
            each for own in row.values() if isinstance(own, list) for each in own if isinstance(each, dict)
        ]
        # A shape and its class may be two values, which then have the same place.
        result = [
            {"id": str([each.get(key) for key in ("x", "y", "width", "points", "rle")]), "value": each}
            for each in values
        ]
        if result or row.get("annotation_id"):
            task["annotations"].append({"result": result, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _image_path(data: Row, folder: Folder, by_upload_name: Mapping[str, list[str]]) -> str:
    paths = {}
    for key, url in data.items():
        if isinstance(url, str):
            local = re.search(r"[?&]d=([^&]*)", url)
            path = unquote(local[1]) if local else unquote(url.partition("?")[0]) if "://" in url else url
            if suffix(path) in IMAGE_SUFFIXES and key != "file_upload":
                paths[key] = path
    if not paths:
        raise BadFile("names no image file", "Export a project that labels images.")
    path = paths.get("image") or next(iter(paths.values()))
    if not (upload := UPLOADED.search(path)):
        return path
    # An upload's name gains a prefix, or in older versions a suffix.
    stored = unquote(upload[1])
    plain = re.sub(r"^[0-9a-f]{8}-", "", stored)
    for form in (stored, plain, re.sub(r"_[A-Za-z0-9]{7}(?=\.\w+$)", "", plain)):
        if folder.images_named(stem(form)):
            return form
        if len(names := set(by_upload_name.get(fold(stem(form)), ()))) == 1:
            return names.pop()
    return plain


def _regions(result: Sequence[Row]) -> list[Row]:
    """Results with one id describe one region. Relations and the image's own choices are no regions."""
    regions: dict[object, Row] = {}
    for index, each in enumerate(result):
        value = each | (each.get("value") or {})
        if value.keys() & {"x", "points", "rle", "vertices", "imageDataURL"}:
            key = each.get("id", index)
            is_another = key in regions and bool(_class_of(regions[key]) and _class_of(value))
            regions.setdefault((index,) if is_another else key, {}).update(value)
    return list(regions.values())


def _class_of(region: Row) -> str:
    names = next((own for key, own in region.items() if key.endswith("labels") and own), ())
    return str(names).strip() if isinstance(names, str) else " ".join(str(each).strip() for each in names)


def _label(region: Row) -> Label:
    """In fractions of the image. A shape turns in pixels, a rectangle about its top left corner."""
    class_name, degrees = (
        _class_of(region) or " ".join(region.get("choices", ())),
        optional_number(region.get("rotation")),
    )
    sides = ("original_width", "original_height")
    width, height = numbers(region, *sides) if degrees or "rle" in region else (100, 100)
    if not (width > 0 and height > 0):
        raise BadFile("records no size for its image", "Open the task, and export again.")
    across, down = width / 100, height / 100
    if "rle" in region:
        rows, columns = _brush_mask(region["rle"], round(height), round(width)).nonzero()
        corners = [(columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1)] if len(rows) else []
        label = around(class_name, corners, "mask")
    elif "points" in region:
        label = around(
            class_name, [(number(x, "x") * across, number(y, "y") * down) for x, y in region["points"]]
        )
    elif "radiusX" in region:
        x, y, radius_x, radius_y = numbers(region, "x", "y", "radiusX", "radiusY")
        label = ellipse(class_name, x * across, y * down, radius_x * across, radius_y * down, degrees)
    elif "height" in region:
        (x, y, w, h), (cos, sin) = numbers(region, "x", "y", "width", "height"), cos_sin(degrees)
        offsets = [(dx, dy) for dx in (0, w * across) for dy in (0, h * down)]
        corners = [(x * across + dx * cos - dy * sin, y * down + dx * sin + dy * cos) for dx, dy in offsets]
        label = around(class_name, corners, "rotated box" if degrees else "box")
    else:
        return no_box(class_name, "point" if "x" in region else "vector or bitmask")
    x1, y1, x2, y2 = label.box
    return label._replace(box=(x1 / width, y1 / height, x2 / width, y2 / height))


def _brush_mask(rle: Sequence[int], height: int, width: int) -> np.ndarray:
    """A brush is RGBA in a stream of bits: a header, and then runs of one value or of listed values."""
    bits, position = "".join(f"{byte:08b}" for byte in rle), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, done = np.zeros(total, bool), 0
    while done < total:
        repeated, length = take(1), take(length_bits[take(2)]) + 1
        values[done : done + length] = (
            take(value_bits) if repeated else [take(value_bits) for _ in range(length)]
        )
        done += length
    return values.reshape(height, width, 4)[..., 3]


def write(images: Sequence[Prelabelled], classes: Sequence[str]) -> Files:
    view = etree.Element("View")
    etree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    choices = etree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for class_name in classes:
        etree.SubElement(choices, "Label", value=class_name)
    yield "label_config.xml", etree.tostring(view, encoding="unicode", pretty_print=True)
    yield "tasks.json", json.dumps([_task(image, classes) for image in images], indent=1)


def _task(image: Prelabelled, classes: Sequence[str]) -> Row:
    result, across, down = [], image.width / 100, image.height / 100
    for index, (class_name, (x1, y1, x2, y2), score) in enumerate(image.rows(classes)):
        value = {"x": x1 / across, "y": y1 / down, "width": (x2 - x1) / across, "height": (y2 - y1) / down}
        region: Row = {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
        }
        region |= {"original_width": image.width, "original_height": image.height, "image_rotation": 0}
        result.append(
            region | {"score": score, "value": value | {"rotation": 0, "rectanglelabels": [class_name]}}
        )
    mean = sum(score for *_, score in image.rows(classes)) / max(1, len(result))
    return {
        "data": {"image": f"/data/local-files/?d=images/{quote(image.name)}"},
        "predictions": [{"model_version": "frcnn", "score": round(mean, 4), "result": result}],
    }


FORMAT = Format("labelstudio", (".json",), SIGNATURE, find_sources, write)
