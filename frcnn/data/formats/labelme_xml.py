"""The XML of MIT's LabelMe, which CVAT exports as LabelMe 3.0. It has the same root element as VOC's."""

import re
from functools import partial

from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import (
    MAX_TEXT_BYTES,
    children,
    flag,
    optional_number,
    read_bytes,
    read_xml,
    recorded_size,
    text_of,
)
from frcnn.data.discovery.folder import Folder, parent, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.masks import mask_from_picture
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.formats.shapes import around, no_box, rectangle, with_shape
from frcnn.data.problems import Problem
from frcnn.structures.shapes import Mask

SIGNATURE = re.compile(r"<pt>\s*<[xy]>|<segm>")
ANY_FILE = re.compile(rf"{SIGNATURE.pattern}|<imagesize>")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_image_sources(
        folder, config, label_files(folder, ".xml", ANY_FILE), partial(read_files, folder, _entry)
    )


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry | None:
    if (root := read_xml(path)).tag != "annotation":
        return None
    image = pairing.image_of(path, text_of(root.find("filename")).replace("\\", "/"))
    size = recorded_size(text_of(root.find("imagesize/nrows")), text_of(root.find("imagesize/ncols")))
    objects = [children(each) for each in root.iter("object") if not flag(text_of(each.find("deleted")))]
    labels = [
        _mask(pairing.folder, path, fields) if "segm" in fields else _outline(fields) for fields in objects
    ]
    return ImageEntry(stem(path), path, image, size, labels)


def _mask(folder: Folder, path: str, fields: dict[str, etree._Element]) -> Label:
    """Return the label of an object whose pixels are in a file of their own, usually under `Masks`."""
    segment = children(fields["segm"])
    box = children(segment["box"])
    corners = [(text_of(box[f"x{end}"]), text_of(box[f"y{end}"])) for end in ("min", "max")]
    label, written = around(text_of(fields.get("name")), corners, "mask"), text_of(segment.get("mask"))
    named = folder.images_named(stem(written))
    places = [
        f"{parent(path)}/Masks/{written}",
        f"{parent(path)}/{written}",
        *(named if len(named) == 1 else ()),
    ]
    if not (file := next(filter(folder.has, places), None)):
        return label._replace(fault=f"is in the file {written}, which does not exist")
    label = with_shape(label, lambda: mask_from_picture(read_bytes(file, MAX_TEXT_BYTES)))
    return (
        label._replace(mask_size=tuple(label.shape.rle["size"])) if isinstance(label.shape, Mask) else label
    )


def _outline(fields: dict[str, etree._Element]) -> Label:
    name = text_of(fields.get("name"))
    points = [(text_of(point.find("x")), text_of(point.find("y"))) for point in fields["polygon"].iter("pt")]
    if text_of(fields.get("type")) == "bounding_box":
        turn = re.search(r"\brotation=([^,\s]+)", text_of(fields.get("attributes")))
        return rectangle(name, around(name, points).box, optional_number(turn and turn[1]))
    return around(name, points) if len(points) > 2 else no_box(name, "line or point")


FORMAT = Format("labelme_xml", (".xml",), SIGNATURE, find_sources)
