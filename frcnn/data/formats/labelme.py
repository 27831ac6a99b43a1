"""LabelMe's JSON, which AnyLabeling writes too: a file for each image, that may hold the image."""

import base64
import json
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from frcnn.config.data import DataSection
from frcnn.data.discovery.cache import embedded_image
from frcnn.data.discovery.files import flag, number, read_json
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.class_lists import class_list_file
from frcnn.data.formats.entries import Files, Format, ImageEntry, Label, Prelabelled, SplitSource
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.formats.shapes import around, class_text, ellipse, line_or_point

# With sorted keys, the embedded image comes first and hides the shapes.
SIGNATURE = re.compile(r'"shapes"\s*:\s*\[\s*\{.*?"points"|"imageData"\s*:\s*"[^"]*\Z', re.DOTALL)
ANY_FILE = re.compile(rf'{SIGNATURE.pattern}|"imagePath"\s*:', re.DOTALL)
SHAPES = {
    "rectangle": "box",
    "polygon": "polygon",
    "cuboid": "polygon",
    "quadrilateral": "polygon",
    "oriented_rectangle": "rotated box",
    "rotation": "rotated box",
    "mask": "mask",
}


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_image_sources(
        folder, label_files(folder, ".json", ANY_FILE), partial(read_files, folder, _entry)
    )


def _entry(pairing: Pairing, path: str) -> ImageEntry | None:
    document = read_json(path)
    if "shapes" not in document:
        return None
    image = pairing.image_of(path, str(document.get("imagePath") or "").replace("\\", "/"))
    if image is None and document.get("imageData"):
        image = embedded_image(path, base64.b64decode(document["imageData"]))
    height, width = (round(number(document.get(key) or 0, key)) for key in ("imageHeight", "imageWidth"))
    size = (height, width) if height > 0 and width > 0 else None
    return ImageEntry(stem(path), path, image, size, [_label(shape) for shape in document["shapes"]])


def _label(shape: dict[str, Any]) -> Label:
    name, kind = class_text(shape["label"]), shape.get("shape_type") or "polygon"
    if kind == "circle":
        centre, rim = ([number(value, "a circle's point") for value in point] for point in shape["points"])
        radius = math.dist(centre, rim)
        return ellipse(name, centre[0], centre[1], radius, radius)
    if kind not in SHAPES:
        return line_or_point(name, kind)
    return around(name, shape["points"], SHAPES[kind])._replace(difficult=flag(shape.get("difficult")))


def write(images: Sequence[Prelabelled], classes: Sequence[str]) -> Files:
    yield class_list_file(classes)
    for image in images:
        shapes: list[dict[str, Any]] = [
            {
                "label": class_name,
                "points": [box[:2], box[2:]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {},
            }
            for class_name, box, _ in image.rows(classes)
        ]
        document: dict[str, Any] = {
            "version": "5.0.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name.rpartition("/")[2],
        }
        document |= {"imageData": None, "imageHeight": image.height, "imageWidth": image.width}
        yield f"{image.name.rpartition('.')[0]}.json", json.dumps(document, indent=2)


FORMAT = Format("labelme", (".json",), SIGNATURE, find_sources, write, image_folder="")
