"""LabelMe's JSON, which AnyLabeling writes too: one file for each image, which may embed the image."""

import base64
import math
import re
from functools import partial
from typing import Any

from frcnn.config.data import DataSection
from frcnn.data.discovery.cache import embedded_image
from frcnn.data.discovery.files import flag, number, read_json, recorded_size
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.masks import mask_from_picture
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.formats.shapes import around, class_text, ellipse, join_parts, line_or_point, with_shape
from frcnn.data.problems import Problem
from frcnn.structures.geometry import GeometricTransform

# If the keys are sorted, the embedded image comes first, and the shapes are not near the start of the file.
SIGNATURE = re.compile(r'"shapes"\s*:\s*\[\s*\{.*?"points"|"imageData"\s*:\s*"[^"]*\Z', re.DOTALL)
ANY_FILE = re.compile(rf'{SIGNATURE.pattern}|"imagePath"\s*:', re.DOTALL)
KINDS = {
    "rectangle": "box",
    "polygon": "polygon",
    "cuboid": "cuboid",
    "quadrilateral": "polygon",
    "oriented_rectangle": "rotated box",
    "rotation": "rotated box",
    "mask": "mask",
}


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_image_sources(
        folder, config, label_files(folder, ".json", ANY_FILE), partial(read_files, folder, _entry)
    )


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry | None:
    document = read_json(path)
    if "shapes" not in document:
        return None
    image = pairing.image_of(path, str(document.get("imagePath") or "").replace("\\", "/"))
    if image is None and document.get("imageData"):
        image = embedded_image(path, base64.b64decode(document["imageData"]))
    size = recorded_size(document.get("imageHeight"), document.get("imageWidth"))
    grouped = [(_label(shape), class_text(shape.get("group_id")) or None) for shape in document["shapes"]]
    return ImageEntry(stem(path), path, image, size, join_parts(grouped, path, problems))


def _label(shape: dict[str, Any]) -> Label:
    name, kind = class_text(shape["label"]), shape.get("shape_type") or "polygon"
    if kind == "circle":
        centre, rim = ([number(value, "a circle's point") for value in point] for point in shape["points"])
        radius = math.dist(centre, rim)
        return ellipse(name, centre[0], centre[1], radius, radius)
    if kind not in KINDS:
        return line_or_point(name, kind)
    label = around(name, shape["points"], KINDS[kind])._replace(difficult=flag(shape.get("difficult")))
    if kind == "mask" and shape.get("mask"):  # a PNG of the pixels inside the box
        placement = GeometricTransform(offset=(int(label.box[0]), int(label.box[1])))
        return with_shape(label, partial(mask_from_picture, base64.b64decode(shape["mask"]), placement))
    return label


FORMAT = Format("labelme", (".json",), SIGNATURE, find_sources)
