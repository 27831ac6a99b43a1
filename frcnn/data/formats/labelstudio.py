"""Label Studio's JSON and JSON-MIN: a list of tasks, with shapes in per cent of the image."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import number, numbers, optional_number, read_json
from frcnn.data.discovery.folder import Folder, name, stem, suffix
from frcnn.data.formats.entries import (
    Annotations,
    Format,
    Label,
    SplitSource,
    reporting,
)
from frcnn.data.formats.masks import brush_alpha
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.shapes import around, ellipse, no_box
from frcnn.data.formats.sources import files_like
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem
from frcnn.structures.geometry import GeometricTransform, cos_sin
from frcnn.structures.masks import mask_from_pixels

REGION = r'"(from_name|(rectangle|polygon|ellipse|brush)labels|original_width)"\s*:'
# SIGNATURE matches only files with annotations, so that a file of predictions never hides other labels.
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
    return per_dataset_sources(folder, files_like(folder, ANY_FILE, ".json"), partial(_parse, folder))


def _parse(folder: Folder, path: str, found: Annotations) -> Iterator[ListedImage]:
    document = read_json(path)
    tasks = _as_tasks(document if isinstance(document, list) else [document])
    key = "annotations" if any(task["annotations"] for task in tasks) else "predictions"
    if key == "predictions" and any(task.get(key) for task in tasks):
        found.problems.append(
            Problem(path, "has predictions and no annotations", "The predictions were read as labels.")
        )
    for index, task in enumerate(tasks, start=1):
        with reporting(found.problems, place := f"{path}, task {task.get('id', index)}"):
            written = _image_path(task["data"], folder)
            done = [
                each for each in task.get(key) or () if not (each.get("was_cancelled") or each.get("skipped"))
            ]
            if not done:
                found.problems.append(
                    Problem(
                        place, f"{name(written)} was skipped or is not annotated", "The image was left out."
                    )
                )
                continue
            if len(done) > 1:
                action = "The annotation that is marked as ground truth is used, or else the newest one."
                found.problems.append(Problem(place, f"has {len(done)} {key}", action))
            best = max(
                done[::-1], key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or "")
            )
            yield ListedImage(
                written, [_label(region) for region in _regions(best["result"])], normalised=True
            )


def _as_tasks(rows: Sequence[Row]) -> list[Row]:
    """Return tasks in the full JSON form. JSON-MIN has one row for each annotation instead."""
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
        # A shape and its class may be two values. They are matched by their coordinates.
        result = [
            {"id": str([each.get(key) for key in ("x", "y", "width", "points", "rle")]), "value": each}
            for each in values
        ]
        if result or row.get("annotation_id"):
            task["annotations"].append({"result": result, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _image_path(data: Row, folder: Folder) -> str:
    """Return the path or the name of the image in a task's data."""
    paths = {}
    for key, url in data.items():
        if isinstance(url, str):
            local = re.search(r"[?&]d=([^&]*)", url)
            path = unquote(local[1]) if local else unquote(url.partition("?")[0]) if "://" in url else url
            if suffix(path) in IMAGE_SUFFIXES and key != "file_upload":
                paths[key] = path
    if not paths:
        raise BadFile("refers to no image file", "Export a project that labels images.")
    path = paths.get("image") or next(iter(paths.values()))
    if not (upload := UPLOADED.search(path)):
        return path
    # Older versions add a suffix to the name of an upload. `Folder` knows the prefix that newer ones add.
    stored = unquote(upload[1])
    plain = re.sub(r"_[A-Za-z0-9]{7}(?=\.\w+$)", "", stored)
    stems = (folder.image_stem(stem(form), is_upload=True) for form in (stored, plain))
    images = next(filter(None, map(folder.images_named, stems)), ())
    return stem(images[0]) + suffix(stored) if images else stored


def _regions(result: Sequence[Row]) -> list[Row]:
    """Return the drawn regions, merging results with one id. Relations and image choices are skipped."""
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
    """Return a region's label in fractions of the image. A rectangle rotates about its top left corner."""
    class_name = _class_of(region) or " ".join(region.get("choices", ()))
    degrees = optional_number(region.get("rotation"))
    sides = ("original_width", "original_height")
    width, height = numbers(region, *sides) if degrees or "rle" in region else (100, 100)
    if not (width > 0 and height > 0):
        raise BadFile("records no size for its image", "Open the task, and export again.")
    across, down = width / 100, height / 100
    if "rle" in region:
        alpha = brush_alpha(region["rle"], round(height), round(width))
        rows, columns = alpha.nonzero()
        corners = [(columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1)] if len(rows) else []
        mask = mask_from_pixels(alpha > alpha.max() // 2)  # a brush has soft edges
        label = around(class_name, corners, "mask")._replace(shape=mask)
    elif "points" in region:
        label = around(
            class_name, [(number(x, "x") * across, number(y, "y") * down) for x, y in region["points"]]
        )
    elif "radiusX" in region:
        x, y, radius_x, radius_y = numbers(region, "x", "y", "radiusX", "radiusY")
        label = ellipse(class_name, x * across, y * down, radius_x * across, radius_y * down, degrees)
    elif "height" in region:
        (x, y, w, h), (cos, sin) = numbers(region, "x", "y", "width", "height"), cos_sin(degrees)
        offsets = [(0, 0), (w * across, 0), (w * across, h * down), (0, h * down)]
        corners = [(x * across + dx * cos - dy * sin, y * down + dx * sin + dy * cos) for dx, dy in offsets]
        label = around(class_name, corners, "rotated box" if degrees else "box")
    else:
        return no_box(class_name, "point" if "x" in region else "vector or bitmask")
    x1, y1, x2, y2 = label.box
    shape = label.shape and label.shape.transformed(GeometricTransform(scale=(1 / width, 1 / height)))
    return label._replace(box=(x1 / width, y1 / height, x2 / width, y2 / height), shape=shape)


FORMAT = Format("labelstudio", (".json",), SIGNATURE, find_sources)
