"""A picture for each image, in which every object has a value of its own, as in Penn-Fudan.

The objects' classes come from VOC's folder `SegmentationClass` if there is one. Otherwise they have none.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import cv2
import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import MAX_TEXT_BYTES, read_bytes, read_lines
from frcnn.data.discovery.folder import Folder, fold, name, parent, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.discovery.search import holds_masks
from frcnn.data.formats.entries import Annotations, Format, ImageEntry, Label, SplitSource, reporting
from frcnn.data.formats.masks import masks_by_id, masks_by_value, open_picture, packed_colors
from frcnn.data.formats.per_image import per_image_sources
from frcnn.data.formats.shapes import mask_label
from frcnn.data.problems import BadFile, Problem
from frcnn.structures import rle
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.shapes import Mask

WORDS = r"(masks?|labels?|instances?|inst|annotations?|seg|segmentations?|gt)"
FOLDER = re.compile(rf"(.*[ _-])?{WORDS}([ _-].*|\d*)|.*masks|segmentationobject(png)?", re.IGNORECASE)
NAME_ENDING = re.compile(rf"([ ._-]{WORDS})+$", re.IGNORECASE)
OBJECT_FOLDER, CLASS_FOLDER = "SegmentationObject", "SegmentationClass"
CLASS_LISTS = ("class_names.txt", "classes.txt", "labels.txt")  # the names, in the order of the values
CHOICES = (
    "If each value is one object, set data.mask_values=objects. If each value is a class, and each of its "
    "separate regions is an object, set data.mask_values=classes."
)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    masks = {path for path in folder.files(".png", ".tif", ".tiff") if _is_named_like_a_mask(folder, path)}
    if not masks:
        return []
    photos = folder.without(
        masks | {each for each in folder.images if holds_masks(folder.relative(parent(each)))}
    )
    # Split lists and pairing go by a label file's name, so each mask stands in under the name of its image.
    files = {f"{parent(path)}/{_image_stem(photos, path)}.mask": path for path in sorted(masks)}
    places = {parent(key) for key in files if photos.images_for(key)}
    files = {key: path for key, path in files.items() if parent(key) in places}
    folder.mask_files |= {path for path in masks if parent(path) in places}
    sources = per_image_sources(photos, config, list(files), partial(_read, photos, config, files), True)
    return [source._replace(read=partial(_with_real_names, source.read, files)) for source in sources]


def _with_real_names(read: Callable[[], Annotations], files: Mapping[str, str]) -> Annotations:
    found = read()
    found.problems = [each._replace(file=files.get(each.file, each.file)) for each in found.problems]
    return found


def _is_named_like_a_mask(folder: Folder, path: str) -> bool:
    """Return whether a file is in a folder such as `masks/train`, or has a name such as `a_mask.png`."""
    for part in reversed(folder.relative(parent(path)).split("/")):
        if FOLDER.fullmatch(part):
            return True
        if re.search("(?i)images?|imgs?|segmentation", part):
            break
    return bool(NAME_ENDING.search(stem(path)) and folder.images_named(NAME_ENDING.sub("", stem(path))))


def _image_stem(photos: Folder, path: str) -> str:
    return stem(path) if photos.images_for(path) else NAME_ENDING.sub("", stem(path))


def _read(photos: Folder, config: DataSection, files: Mapping[str, str], keys: Sequence[str]) -> Annotations:
    found, pairing = Annotations(), Pairing(photos, keys)
    scattered: list[str] = []  # the file of each value that covers several separate regions
    for key in keys:
        with reporting(found.problems, path := files[key]):
            picture = open_picture(read_bytes(path, MAX_TEXT_BYTES))
            is_voc = name(parent(path)).startswith(OBJECT_FOLDER)
            masks = masks_by_id(picture, has_void=is_voc)
            if config.mask_values == "classes":
                names = _class_names(photos, photos.root)
                labels = [
                    mask_label(names.get(value, str(value)), region)
                    for value, mask in masks.items()
                    for region in _regions(mask)
                ]
            else:
                own = list(masks.values())
                labels = (
                    _with_classes(photos, path, own) if is_voc else [mask_label("", each) for each in own]
                )
                scattered += [
                    path for mask in own if not (is_voc or config.mask_values) and _regions(mask)[1:]
                ]
            size = picture.height, picture.width
            found.entries.append(ImageEntry(stem(key), path, pairing.image_of(key), size, labels))
    count = sum(len(entry.labels or ()) for entry in found.entries)
    if len(scattered) > count / 3:
        cause = f"{len(scattered)} of the {count} values in this split's masks cover several separate regions"
        found.problems.append(Problem(scattered[0], cause, CHOICES, fatal=True))
    return found


def _regions(mask: Mask) -> list[Mask]:
    """Return the separate regions of a mask. Pixels that touch at a corner are in one region."""
    pixels, left, top = rle.cropped_pixels(mask.rle)
    count, regions = cv2.connectedComponents(pixels.view(np.uint8))
    if count <= 2:
        return [mask]
    return list(masks_by_value(regions, GeometricTransform(offset=(left, top))).values())


def _with_classes(folder: Folder, path: str, masks: Sequence[Mask]) -> list[Label]:
    """Return the labels of a file in `SegmentationObject`, each with the class of most of its pixels."""
    home = parent(parent(path))
    class_file = f"{home}/{name(parent(path)).replace(OBJECT_FOLDER, CLASS_FOLDER)}/{name(path)}"
    if not (masks and class_file in folder.hidden):
        return [mask_label("", mask) for mask in masks]
    picture, colors = open_picture(read_bytes(class_file, MAX_TEXT_BYTES)), _class_colors(folder, home)
    if [picture.height, picture.width] != masks[0].rle["size"]:
        raise BadFile(f"has another size than {class_file}", "Save both masks at the size of the image.")
    by_color = bool(colors) and picture.mode != "L"
    names = colors if by_color else _class_names(folder, home)
    classes = masks_by_value(packed_colors(picture)) if by_color else masks_by_id(picture, has_void=True)
    labels = []
    for mask in masks:
        shared = {value: rle.shared_area(mask.rle, each.rle) for value, each in classes.items()}
        value = max(shared, key=shared.__getitem__, default=0)
        labels.append(mask_label(names.get(value, str(value)) if shared.get(value) else "", mask))
    return labels


def _class_colors(folder: Folder, home: str) -> dict[int, str]:
    """Return the class of each colour 0xRRGGBB in CVAT's `labelmap.txt`, whose lines are `name:r,g,b::`."""
    lines = read_lines(path) if folder.has(path := f"{home}/labelmap.txt") else []
    rows = (re.match(r"([^#].*?):(\d+),(\d+),(\d+)", line) for _, line in lines)
    return {int(row[2]) << 16 | int(row[3]) << 8 | int(row[4]): row[1] for row in rows if row}


def _class_names(folder: Folder, home: str) -> dict[int, str]:
    """Return the class of each value. A list that does not start with the background starts at 1."""
    for path in (f"{home}/{each}" for each in CLASS_LISTS):
        with suppress(BadFile):
            if names := [line for _, line in read_lines(path) if line != "__ignore__"]:
                return dict(enumerate(names, start=int("background" not in fold(names[0]))))
    return {}


FORMAT = Format("instance_png", (), re.compile(""), find_sources)
