"""PASCAL VOC: one XML file for each image, with or without the devkit's split lists.

roLabelImg adds rotated boxes to this format. The devkit keeps masks in `SegmentationObject`.
"""

import math
import re
from functools import partial

from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import (
    MAX_TEXT_BYTES,
    children,
    flag,
    number,
    optional_number,
    peek,
    read_bytes,
    read_xml,
    recorded_size,
    text_of,
)
from frcnn.data.discovery.folder import Folder, parent, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.instance_png import OBJECT_FOLDER
from frcnn.data.formats.masks import masks_by_id, open_picture
from frcnn.data.formats.per_image import per_image_sources, read_files
from frcnn.data.formats.shapes import NOT_READ, centred, rectangle, rotated_box
from frcnn.data.problems import BadFile, Problem, counted
from frcnn.data.records import Box

ANNOTATION_TAG = re.compile(r"<annotation[\s>/]")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    read = partial(read_files, folder, _entry)
    return per_image_sources(folder, config, _annotation_files(folder), read, with_unlabelled=True)


def _annotation_files(folder: Folder) -> list[str]:
    """Return every XML file in the folders that hold annotations, so that a damaged file is reported too."""
    files = folder.files(".xml")
    places: set[str] = set()
    for path in files:
        if parent(path) not in places and ANNOTATION_TAG.search(peek(path)):
            places.add(parent(path))
    if places:
        places |= {parent(path) for path in files if folder.images_for(path)}
    return [path for path in files if parent(path) in places]


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry | None:
    if etree.QName(root := read_xml(path)).localname != "annotation":
        return None
    fields = children(root)
    image = pairing.image_of(path, text_of(fields.get("filename")).replace("\\", "/"))
    sides = children(fields.get("size"))
    size = recorded_size(text_of(sides.get("height")), text_of(sides.get("width")))
    objects = [_label(element) for element in root.iterdescendants("{*}object", "{*}Object", "{*}OBJECT")]
    corners = [value for label, _ in objects for value in label.box]
    if corners and max(corners) <= 1 and not all(value.is_integer() for value in corners):
        return ImageEntry(stem(path), path, image, None, [label for label, _ in objects], normalised=True)
    labels = [
        label
        if label.shape
        else rectangle(label.name, _continuous(label.box), degrees)._replace(difficult=label.difficult)
        for label, degrees in objects
    ]
    masks = f"{parent(parent(path))}/{OBJECT_FOLDER}"
    if masks in pairing.folder.image_folders and pairing.folder.has(file := f"{masks}/{stem(path)}.png"):
        labels = (
            _with_masks(labels, file)
            if pairing.folder.reads_shapes
            else [label._replace(shape=NOT_READ) for label in labels]
        )
    return ImageEntry(stem(path), path, image, size, labels)


def _with_masks(labels: list[Label], file: str) -> list[Label]:
    """Return the labels with their masks. The id k in the picture `file` is the XML's k-th object."""
    try:
        picture = open_picture(read_bytes(file, MAX_TEXT_BYTES))
        masks = masks_by_id(picture, has_void=True)
    except BadFile as error:
        return [label._replace(fault=f"is in {file}, which {error.cause}") for label in labels]
    if max(masks, default=0) > len(labels):
        raise BadFile(
            f"has {counted(len(labels), 'object')}, but {file} has the id {max(masks)}",
            "If the masks do not follow the XML, set data.format=instance_png to read only the masks.",
        )
    size = picture.height, picture.width
    return [
        label._replace(kind="mask", shape=masks[number], mask_size=size) if number in masks else label
        for number, label in enumerate(labels, start=1)
    ]


def _label(element: etree._Element) -> tuple[Label, float]:
    """Return an object with its corners as written, and the rotation in degrees that CVAT records for it."""
    fields = children(element)  # direct children only: the boxes of <part> are not objects
    where = f"the object at line {element.sourceline}"
    class_name = text_of(fields.get("name"))
    difficult = flag(text_of(fields.get("difficult")))
    if class_name and "robndbox" in fields:  # the centre, the sides, and clockwise radians
        values = children(fields["robndbox"])
        x, y, width, height, angle = (
            number(text_of(values.get(key)), f"{key} of {where}") for key in ("cx", "cy", "w", "h", "angle")
        )
        label = rotated_box(class_name, centred(x, y, width, height), math.degrees(angle))
        return label._replace(difficult=difficult), 0
    if not class_name or "bndbox" not in fields:
        missing = "bndbox" if class_name else "name"
        raise BadFile(f"{where} has no <{missing}>", "Complete that object, or remove it.")
    corners = children(fields["bndbox"])
    x1, y1, x2, y2 = (
        number(text_of(corners.get(key)), f"{key} of {where}") for key in ("xmin", "ymin", "xmax", "ymax")
    )
    attributes = map(children, fields.get("attributes", ()))
    turns = (text_of(each.get("value")) for each in attributes if text_of(each.get("name")) == "rotation")
    return Label(class_name, (x1, y1, x2, y2), difficult=difficult), sum(map(optional_number, turns))


def _continuous(box: Box) -> Box:
    """Return a VOC box in continuous pixels, by subtracting 1 from its left and its top.

    VOC counts pixels from 1, and includes the pixels at both ends.
    """
    x1, y1, x2, y2 = box
    x1, x2 = (x1 - 1, x2) if x1 <= x2 else (x1, x2 - 1)
    y1, y2 = (y1 - 1, y2) if y1 <= y2 else (y1, y2 - 1)
    return x1, y1, x2, y2


FORMAT = Format("voc", (".xml",), re.compile(r"<(ro)?bndbox[\s>]", re.IGNORECASE), find_sources)
