"""The label files of each format that `predict --format` writes."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import yaml
from lxml import etree

from frcnn.predict.regions import Prelabelled, Region
from frcnn.structures.geometry import box_corners
from frcnn.structures.masks import mask_area
from frcnn.structures.outlines import single_outline, smallest_rectangle
from frcnn.structures.shapes import Corners, Polygons

Files = Iterator[tuple[str, str]]  # the relative path and the text of each file to write
Row = dict[str, Any]


class Prelabels(NamedTuple):
    """A dataset to write."""

    images: Sequence[Prelabelled]
    classes: Sequence[str]
    task: str


class LabelWriter(NamedTuple):
    """How to write one format."""

    files: Callable[[Prelabels], Files]
    image_folder: str = "images"  # where the files expect the images
    tasks: tuple[str, ...] = ("boxes", "masks", "rotated")  # the tasks whose shapes the format can hold


def coco(dataset: Prelabels) -> Files:
    """Yield a COCO file in CVAT's layout. Ids start at 1, because the category 0 means none to CVAT."""
    images: list[Row] = []
    rows: list[Row] = []
    for image_id, image in enumerate(dataset.images, start=1):
        images.append({"id": image_id, "file_name": image.name, "height": image.height, "width": image.width})
        for label, _, score, (x1, y1, x2, y2), shape in image.regions:
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            area = mask_area(shape, (image.height, image.width)) if shape else round(width * height, 2)
            parts = [part.ravel().tolist() for part in shape.parts] if shape else []
            row: Row = {"id": len(rows) + 1, "image_id": image_id, "category_id": label + 1}
            row |= {"bbox": [x1, y1, width, height], "area": area}
            rows.append(row | {"segmentation": parts, "iscrowd": 0, "score": score})
    categories = [{"id": i, "name": name, "supercategory": ""} for i, name in enumerate(dataset.classes, 1)]
    document = {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": rows}
    yield "annotations/instances_default.json", json.dumps(document)


def yolo(dataset: Prelabels) -> Files:
    """Yield a YOLO dataset. Ultralytics requires `val`, so data.yaml gives the training images there."""
    classes = dataset.classes
    yield _class_list(classes)
    content = {"train": "images", "val": "images", "nc": len(classes), "names": dict(enumerate(classes))}
    yield "data.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    for image in dataset.images:
        lines = []
        for region in image.regions:
            # Ultralytics would discard the whole image for one point outside it.
            fractions = (_yolo_points(region) / (image.width, image.height)).clip(0, 1)
            lines.append(f"{region.label} {' '.join(f'{value:.7f}' for value in fractions.flat)}\n")
        yield f"labels/{image.stem}.txt", "".join(lines)


def _yolo_points(region: Region) -> np.ndarray:
    """Return `[P, 2]`: the centre and the size of a box, or the vertices of a shape."""
    if region.shape is None:
        x1, y1, x2, y2 = region.box
        return np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
    points = single_outline(region.shape)
    if isinstance(region.shape, Polygons) and len(points) == 4:  # four points would mean a rotated box
        return np.insert(points, 1, points[:2].mean(0), axis=0)
    return points


def dota(dataset: Prelabels) -> Files:
    """Yield DOTA's text files. Spaces separate their columns, so a class name gets hyphens instead."""
    classes = [re.sub(r"\s+", "-", name.strip()) for name in dataset.classes]
    yield _class_list(classes)
    for image in dataset.images:
        lines = []
        for label, _, _, box, shape in image.regions:
            corners = shape.points if isinstance(shape, Corners) else box_corners(np.array(box))
            corners = smallest_rectangle(shape) if isinstance(shape, Polygons) else corners
            lines.append(f"{' '.join(f'{value:.2f}' for value in corners.flat)} {classes[label]} 0\n")
        yield f"labelTxt/{image.stem}.txt", "".join(lines)


def voc(dataset: Prelabels) -> Files:
    """Yield an XML file for each image. VOC counts pixels from 1."""
    yield _class_list(dataset.classes)
    for image in dataset.images:
        path = PurePosixPath(image.name)
        root = _with_texts(etree.Element("annotation"), folder=path.parent.name, filename=path.name)
        _with_texts(etree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
        for _, name, _, (x1, y1, x2, y2), _ in image.regions:
            element = etree.SubElement(root, "object")
            _with_texts(element, name=name, pose="Unspecified", truncated=0, difficult=0)
            box = etree.SubElement(element, "bndbox")
            _with_texts(box, xmin=round(x1 + 1, 2), ymin=round(y1 + 1, 2), xmax=x2, ymax=y2)
        yield f"{image.stem}.xml", _xml_text(root)


def cvat(dataset: Prelabels) -> Files:
    """Yield "CVAT for images". CVAT numbers a task's frames in the order of their names."""
    root = _with_texts(etree.Element("annotations"), version="1.1")
    task = etree.SubElement(etree.SubElement(root, "meta"), "task")
    labels = etree.SubElement(_with_texts(task, size=len(dataset.images), mode="annotation"), "labels")
    for name in dataset.classes:
        _with_texts(etree.SubElement(labels, "label"), name=name, attributes="")
    for index, image in enumerate(sorted(dataset.images, key=lambda image: image.name)):
        size = {"width": str(image.width), "height": str(image.height)}
        element = etree.SubElement(root, "image", id=str(index), name=image.name, **size)
        for group, region in enumerate(image.regions, start=1):
            for tag, own in _cvat_shapes(region, group):
                etree.SubElement(
                    element, tag, label=region.name, source="auto", occluded="0", **own, z_order="0"
                )
    yield "annotations.xml", _xml_text(root)


def _cvat_shapes(region: Region, group: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the tag and the attributes of a region's shapes. CVAT turns a box clockwise about its centre."""
    if isinstance(region.shape, Polygons):
        grouping = {"group_id": str(group)} if len(region.shape.parts) > 1 else {}
        for part in region.shape.parts:
            yield "polygon", {"points": ";".join(f"{x:.2f},{y:.2f}" for x, y in part), **grouping}
        return
    values = dict(zip(("xtl", "ytl", "xbr", "ybr"), region.box, strict=True))
    if region.shape:
        (x, y), turned = region.shape.points.mean(0).tolist(), _turned_boxes(region.shape)[0]
        box = x - turned.width / 2, y - turned.height / 2, x + turned.width / 2, y + turned.height / 2
        values = {key: round(value, 2) for key, value in zip(values, box, strict=True)}
        values["rotation"] = turned.rotation
    yield "box", {key: str(value) for key, value in values.items()}


def labelme(dataset: Prelabels) -> Files:
    """Yield a JSON file for each image. The parts of one mask share a group id."""
    yield _class_list(dataset.classes)
    for image in dataset.images:
        shapes: list[Row] = []
        for group, (_, name, _, box, shape) in enumerate(image.regions, start=1):
            kind = (
                "polygon" if isinstance(shape, Polygons) else "oriented_rectangle" if shape else "rectangle"
            )
            parts = [part.tolist() for part in shape.parts] if shape else [[box[:2], box[2:]]]
            common: Row = {"group_id": group if len(parts) > 1 else None, "shape_type": kind, "flags": {}}
            shapes += [{"label": name, "points": points, **common} for points in parts]
        document: Row = {"version": "5.0.1", "flags": {}, "shapes": shapes}
        document |= {"imagePath": PurePosixPath(image.name).name, "imageData": None}
        document |= {"imageHeight": image.height, "imageWidth": image.width}
        yield f"{image.stem}.json", json.dumps(document, indent=2)


def labelstudio(dataset: Prelabels) -> Files:
    """Yield a labelling interface, and tasks that have the regions as predictions."""
    view, tool = etree.Element("View"), "PolygonLabels" if dataset.task == "masks" else "RectangleLabels"
    etree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    choices = etree.SubElement(view, tool, name="label", toName="image")
    for name in dataset.classes:
        etree.SubElement(choices, "Label", value=name)
    yield "label_config.xml", etree.tostring(view, encoding="unicode", pretty_print=True)
    yield (
        "tasks.json",
        json.dumps([_labelstudio_task(each, tool.lower()) for each in dataset.images], indent=1),
    )


def _labelstudio_task(image: Prelabelled, kind: str) -> Row:
    common = {"type": kind, "from_name": "label", "to_name": "image", "original_width": image.width}
    common |= {"original_height": image.height, "image_rotation": 0}
    result = []
    for index, region in enumerate(image.regions):
        value = _labelstudio_value(region, image) | {kind: [region.name]}
        result.append({"id": f"box{index}", **common, "score": region.score, "value": value})
    mean = sum(region.score for region in image.regions) / max(1, len(result))
    return {
        "data": {"image": f"/data/local-files/?d=images/{quote(image.name)}"},
        "predictions": [{"model_version": "frcnn", "score": round(mean, 4), "result": result}],
    }


def _labelstudio_value(region: Region, image: Prelabelled) -> Row:
    """Return a region in per cent of the image. Label Studio turns a box clockwise about its first corner."""
    per_cent = np.array([image.width, image.height]) / 100
    if isinstance(region.shape, Polygons):
        return {"points": (single_outline(region.shape) / per_cent).round(6).tolist(), "closed": True}
    x1, y1, x2, y2 = region.box
    boxes = _turned_boxes(region.shape) if region.shape else [_TurnedBox(x1, y1, x2 - x1, y2 - y1, 0)]
    values = np.array(boxes) / (*per_cent, *per_cent, 1)
    # Label Studio refuses more than 100 per cent. Starting from another corner usually avoids that.
    *sides, rotation = values[values[:, :4].max(1).clip(min=100).argmin()].tolist()
    return _TurnedBox._make([*(min(value, 100) for value in sides), rotation or 0])._asdict()


class _TurnedBox(NamedTuple):
    x: float  # of the corner that was at the top left before the turn
    y: float
    width: float
    height: float
    rotation: float  # in degrees from 0 to 360, clockwise on screen


def _turned_boxes(box: Corners) -> list[_TurnedBox]:
    """Return the four ways to describe a rotated box, with the smallest turn first."""
    ways = []
    for start in range(4):
        first, second, _, last = np.roll(box.points, -start, axis=0).tolist()
        degrees = round(math.degrees(math.atan2(second[1] - first[1], second[0] - first[0])) % 360, 4) % 360
        ways.append(_TurnedBox(first[0], first[1], math.dist(first, second), math.dist(first, last), degrees))
    return sorted(ways, key=lambda way: min(way.rotation, 360 - way.rotation))


def _class_list(classes: Sequence[str]) -> tuple[str, str]:
    return "classes.txt", "".join(f"{name}\n" for name in classes)


def _with_texts(element: etree._Element, **texts: object) -> etree._Element:
    """Add a child for each tag and text, and return `element`."""
    for tag, text in texts.items():
        etree.SubElement(element, tag).text = str(text)
    return element


def _xml_text(root: etree._Element) -> str:
    return etree.tostring(root, encoding="utf-8", pretty_print=True, xml_declaration=True).decode()


WRITERS = {
    "coco": LabelWriter(coco),
    "yolo": LabelWriter(yolo),
    "voc": LabelWriter(voc, image_folder="", tasks=("boxes",)),
    "dota": LabelWriter(dota, tasks=("boxes", "rotated")),
    "cvat": LabelWriter(cvat),
    "labelstudio": LabelWriter(labelstudio),
    "labelme": LabelWriter(labelme, image_folder=""),
}
