"""COCO: one JSON file for each split, as the official release, Roboflow, CVAT and Label Studio write it."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import peek, read_json, recorded_size
from frcnn.data.discovery.folder import Folder, name, parent, stem
from frcnn.data.discovery.pairing import find_images, moved_from
from frcnn.data.discovery.roles import role
from frcnn.data.discovery.search import FileIndex
from frcnn.data.formats.coco_rows import (
    Row,
    are_fractions,
    as_id,
    class_names,
    compact_segmentation,
    label_of,
    refuse_corner_boxes,
)
from frcnn.data.formats.entries import (
    EXPORT_AGAIN,
    Annotations,
    Format,
    ImageEntry,
    Label,
    SplitSource,
    same_labels,
)
from frcnn.data.formats.per_dataset import ALL_FRACTIONS, MAX_FRACTION
from frcnn.data.formats.sources import split_file_roles, subfolder_names
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import ImageId
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.shapes import Polygons

COCO_NAME = re.compile(r"instances_.*|.*\.coco", re.IGNORECASE)
COCO_CONTENT = re.compile(r'"(images|annotations)"\s*:\s*\[\s*\{|"supercategory"')
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    is_coco = {
        path: bool(COCO_NAME.fullmatch(stem(path)) or COCO_CONTENT.search(start))
        for path in folder.files(".json")
        if not (start := peek(path)).lstrip().startswith("[")  # a list holds results, whatever its name
    }
    files = [path for path in is_coco if is_coco[path]]
    if not files:
        return []
    # A file beside them that is named for a split is read too, so that any damage to it is reported.
    places = set(map(parent, files))
    files += [path for path in is_coco if not is_coco[path] and parent(path) in places and role(stem(path))]
    roles = split_file_roles(folder, files)
    for_detection = {path for path in roles if not name(path).startswith(OTHER_TASKS)} or set(roles)
    short_names = Counter(_short_name(folder, path) for path in roles)
    index, sources = FileIndex(folder, folder.images), []
    for path, own_role in roles.items():
        short = _short_name(folder, path)
        sources.append(
            SplitSource(
                short if short_names[short] == 1 else folder.relative(path),
                own_role,
                partial(_read, index, path, own_role),
                aliases=(short, stem(path), name(path), path),
                on_request=path not in for_detection,
                subfolders=frozenset(subfolder_names(folder, parent(path))),
            )
        )
    return sources


def _short_name(folder: Folder, path: str) -> str:
    if stem(path).startswith("_annotations"):
        return folder.relative(parent(path)) or "all"
    return stem(path).removeprefix("instances_")


def _read(index: FileIndex, path: str, own_role: str | None) -> Annotations:
    found = Annotations()
    try:
        document = read_json(path, partial(compact_segmentation, reads_shapes=index.folder.reads_shapes))
        images, rows, categories = (_table(document, key) for key in ("images", "annotations", "categories"))
        used = {as_id(row.get("category_id")) for row in rows}
        names = class_names(categories, used)
        labels = _labels_by_image(path, images, rows, names, found.problems)
        every_label = [label for own in labels.values() for label in own]
        refuse_corner_boxes(every_label)
        normalised = are_fractions(every_label)
    except BadFile as error:
        return Annotations(problems=[error.at(path)])
    if normalised:
        action = "The boxes were read as fractions of the image: left, top, width and height."
        found.problems.append(Problem(path, ALL_FRACTIONS, action))
    found.declare(path, names, used)

    written = [
        str(image.get("file_name") or image.get("coco_url") or "").replace("\\", "/") for image in images
    ]
    files = find_images(index, path, written, own_role, found.problems)
    for image, file_name in zip(images, written, strict=True):
        source, image_id = f"{path}, image {file_name or image.get('id')}", as_id(image.get("id"))
        try:
            if isinstance(file := files[file_name], BadFile):
                raise file
            size = recorded_size(image.get("height"), image.get("width"))
        except BadFile as error:
            found.problems.append(error.at(source))
            continue
        own = [_in_pixels(label, size) for label in labels[image_id]] if normalised else labels[image_id]
        moved = moved_from(file_name, file)
        found.entries.append(
            ImageEntry(image_id, source, file, size, own, normalised and not size, moved, path)
        )
    info = document.get("info")
    _keep_each_image_once(found, isinstance(info, dict) and info.get("contributor") == "Label Studio")
    return found


def _table(document: object, key: str) -> list[Row]:
    rows = document.get(key) if isinstance(document, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadFile(f"has no list of '{key}', so it is not a COCO detection file", EXPORT_AGAIN)
    return rows


def _labels_by_image(
    path: str, images: Sequence[Row], rows: Sequence[Row], names: dict[int, str], problems: list[Problem]
) -> dict[ImageId, list[Label]]:
    labels: dict[ImageId, list[Label]] = {as_id(image.get("id")): [] for image in images}
    if len(labels) < len(images):
        twice = Counter(as_id(image.get("id")) for image in images).most_common(1)[0][0]
        raise BadFile(f"two images have the id {twice}", EXPORT_AGAIN)
    for row in rows:
        try:
            if (image_id := as_id(row.get("image_id"))) not in labels:
                raise BadFile(f"image_id {image_id} is not among the images", EXPORT_AGAIN)
            labels[image_id].append(label_of(row, names))
        except BadFile as error:
            problems.append(error.at(f"{path}, annotation {row.get('id')}"))
    return labels


def _in_pixels(label: Label, size: tuple[int, int] | None) -> Label:
    """Scale a label whose box is in fractions to an image of `size`. Without a size, nothing is scaled."""
    height, width = size or (1, 1)
    (x1, y1, x2, y2), shape = label.box, label.shape
    if isinstance(shape, Polygons) and all(part.max() <= MAX_FRACTION for part in shape.parts):
        shape = shape.transformed(GeometricTransform(scale=(width, height)))
    elif not (size and label.kind == "box"):  # a shape in pixels cannot stand beside a box in fractions
        shape = None
    box = x1 * width, y1 * height, x2 * width, y2 * height
    return label._replace(box=box, area=None, kind="box", shape=shape)


def _keep_each_image_once(found: Annotations, from_label_studio: bool) -> None:
    """Remove repeated entries. Label Studio lists an image once for each annotation of it, newest first."""
    first: dict[object, ImageEntry] = {}
    for entry in found.entries:
        other = first.setdefault((entry.source, entry.image or entry.id), entry)
        if other is entry:
            continue
        if from_label_studio or same_labels(entry, other):
            action = (
                "Only its first entry is used. In an export of Label Studio, that is the newest annotation."
            )
            found.problems.append(Problem(entry.source, "is listed more than once", action))
        else:
            action = "Remove one of its entries from the file, or give all its annotations the same image_id."
            found.problems.append(
                Problem(entry.source, "is listed twice, with different labels", action, fatal=True)
            )
    found.entries = list(first.values())


FORMAT = Format("coco", (".json",), COCO_CONTENT, find_sources)
