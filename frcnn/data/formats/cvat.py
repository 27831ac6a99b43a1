"""CVAT for images: one XML file for a task or a project."""

import re
from collections.abc import Iterator, Sequence

from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import (
    MAX_JSON_BYTES,
    add_children,
    flag,
    number,
    numbers,
    read_xml,
    text_of,
    xml_text,
)
from frcnn.data.discovery.folder import Folder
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
from frcnn.data.formats.shapes import around, ellipse, line_or_point, rectangle

# The list of a large project's tasks may hide the first image.
SIGNATURE = re.compile(r"<annotations[\s>].*?(<image\s[^>]*name=|<meta>)", re.DOTALL)
NO_BOXES = ("tag", "polyline", "points", "skeleton")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(folder, files_like(folder, SIGNATURE, ".xml"), _parse)


def _parse(path: str, found: Annotations) -> Iterator[Listed]:
    root = read_xml(path, MAX_JSON_BYTES // 4)
    declared = (
        each for each in root.iterfind("meta/*/labels/label") if text_of(each.find("type")) not in NO_BOXES
    )
    names = dict.fromkeys(filter(None, (text_of(each.find("name")) for each in declared)))
    found.declare(path, dict(enumerate(names, start=1)), ())
    subsets = {image.get("subset") for image in root.iterfind("image")}
    for image in root.iterfind("image"):
        with reporting(found.problems, f"{path}, line {image.sourceline}"):
            labels = [
                _label(each) for each in image.iterchildren(etree.Element) if not flag(each.get("outside"))
            ]
            size = [number(image.get(key) or 0, key) for key in ("height", "width")]
            subset = image.get("subset", "") if len(subsets) > 1 else ""  # whose images have their own folder
            yield Listed(f"{subset}/" * bool(subset) + image.attrib["name"], labels, size, subset)


def _label(element: etree._Element) -> Label:
    fields = dict(element.attrib)
    name, degrees = fields["label"].strip(), number(fields.get("rotation") or 0, "rotation")
    match element.tag:
        case "box":
            return rectangle(name, numbers(fields, "xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = numbers(fields, "cx", "cy", "rx", "ry")
            return ellipse(name, x, y, radius_x, radius_y, degrees)
        case "polygon":
            return around(name, (point.split(",") for point in fields["points"].split(";") if point.strip()))
        case "cuboid":
            return around(name, [(fields[key], fields[f"y{key[1:]}"]) for key in fields if key[0] == "x"])
        case "mask":
            x, y, width, height = numbers(fields, "left", "top", "width", "height")
            return Label(name, (x, y, x + width, y + height), shape="mask")
    return line_or_point(name, element.tag)


def write(images: Sequence[Prelabelled], classes: Sequence[str]) -> Files:
    root = add_children(etree.Element("annotations"), version="1.1")
    task = add_children(
        etree.SubElement(etree.SubElement(root, "meta"), "task"), size=len(images), mode="annotation"
    )
    labels = etree.SubElement(task, "labels")
    for class_name in classes:
        add_children(etree.SubElement(labels, "label"), name=class_name, attributes="")
    for index, image in enumerate(
        sorted(images, key=lambda image: image.name)
    ):  # as CVAT numbers a task's frames
        element = etree.SubElement(
            root, "image", id=str(index), name=image.name, width=str(image.width), height=str(image.height)
        )
        for class_name, box, _ in image.rows(classes):
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True))
            etree.SubElement(
                element, "box", label=class_name, source="auto", occluded="0", **corners, z_order="0"
            )
    yield "annotations.xml", xml_text(root)


FORMAT = Format("cvat", (".xml",), SIGNATURE, find_sources, write)
