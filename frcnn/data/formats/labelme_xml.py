"""The XML of MIT's LabelMe, which CVAT exports as LabelMe 3.0. It starts as VOC's does."""

import re
from functools import partial

from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import children, flag, number, optional_number, read_xml, text_of
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.formats.shapes import around, no_box, rectangle

SIGNATURE = re.compile(r"<pt>\s*<[xy]>|<segm>")
ANY_FILE = re.compile(rf"{SIGNATURE.pattern}|<imagesize>")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_image_sources(
        folder, label_files(folder, ".xml", ANY_FILE), partial(read_files, folder, _entry)
    )


def _entry(pairing: Pairing, path: str) -> ImageEntry | None:
    if (root := read_xml(path)).tag != "annotation":
        return None
    image = pairing.image_of(path, text_of(root.find("filename")).replace("\\", "/"))
    height, width = (
        round(number(text_of(root.find(f"imagesize/{key}")) or 0, key)) for key in ("nrows", "ncols")
    )
    labels = [
        _label(children(each)) for each in root.iter("object") if not flag(text_of(each.find("deleted")))
    ]
    return ImageEntry(stem(path), path, image, (height, width) if height > 0 and width > 0 else None, labels)


def _label(fields: dict[str, etree._Element]) -> Label:
    name = text_of(fields.get("name"))
    if "segm" in fields:
        box = children(children(fields["segm"])["box"])
        return around(
            name, [(text_of(box[f"x{end}"]), text_of(box[f"y{end}"])) for end in ("min", "max")], "mask"
        )
    points = [(text_of(point.find("x")), text_of(point.find("y"))) for point in fields["polygon"].iter("pt")]
    if text_of(fields.get("type")) == "bounding_box":
        turn = re.search(r"\brotation=([^,\s]+)", text_of(fields.get("attributes")))
        return rectangle(name, around(name, points).box, optional_number(turn and turn[1]))
    return around(name, points) if len(points) > 2 else no_box(name, "line or point")


FORMAT = Format("labelme_xml", (".xml",), SIGNATURE, find_sources)
