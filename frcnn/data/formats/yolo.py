"""YOLO: a text file for each image, with class names in `data.yaml` or `classes.txt`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from frcnn.data.files import number, peek, read_lines
from frcnn.data.folder import ROLES, Folder, by_stem, fold, name, parent, role, stem, suffix, walk
from frcnn.data.formats.entries import Entry, Label, Reading, Source, first_in_charge, sources_by_folder
from frcnn.data.formats.yolo_files import NAME_FILES, class_names, find_written, read_description
from frcnn.data.images import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem

LABEL_LINE = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+\d.eE,]+){4}", re.MULTILINE)
IMAGE_LINE = re.compile(rb"\A\W*\S.*\.(jpe?g|png|bmp|webp|tiff?)[ \t]*$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    folder: Folder
    label_files: dict[str, list[str]]  # by stem
    names: list[str] | None
    keypoints: bool  # the numbers after the box are keypoints, not a polygon
    notes: list[Problem]


def find_sources(folder: Folder) -> list[Source]:
    texts = [path for path in folder.files(".txt") if fold(name(path)) not in NAME_FILES]
    paired = {path: images for path in texts if (images := _images_for(folder, path))}
    path, description = read_description(folder)
    if not path and not any(LABEL_LINE.search(peek(text)) for text in paired):
        return []

    names, notes = class_names(folder, path, description)
    layout = Layout(folder, by_stem(texts), names, "kpt_shape" in description, notes)
    homes = _homes(path, description)
    described = [
        Source(
            ROLES[key.lower()],
            ROLES[key.lower()],
            partial(_read_places, layout, path, written, homes),
            (key,),
        )
        for key, written in description.items()
        if key.lower() in ROLES and written not in ("", "null", "~", [])
    ]
    # Darknet's lists of image paths, such as train.txt.
    listed = [
        Source(
            stem(text),
            role(stem(text)),
            partial(_read_places, layout, text, name(text), [parent(text), folder.root]),
            (text,),
            on_request=not role(stem(text)),
        )
        for text in texts
        if text not in paired and IMAGE_LINE.search(peek(text))
    ]
    labelled = {parent(image) for images in paired.values() for image in images}
    images = [image for image in folder.images if parent(image) in labelled]
    return first_in_charge(
        described, listed, sources_by_folder(folder, images, partial(_read_images, layout))
    )


def _images_for(folder: Folder, label_file: str) -> Sequence[str]:
    """The images that `a.txt` or `a.jpg.txt` may label."""
    own = stem(label_file)
    return folder.images_named(own) or (
        folder.images_named(stem(own)) if suffix(own) in IMAGE_SUFFIXES else ()
    )


def _homes(path: str, description: dict[str, Any]) -> list[str]:
    """Where the YAML file's paths start. Its `path` comes first only where that lies below the file."""
    home = parent(path)
    stated = find_written(str(description["path"]), [home]) if "path" in description else None
    if stated is None:
        return [home]
    return [stated, home] if stated.startswith(home) else [home, stated]


def _read_places(layout: Layout, path: str, written: Any, homes: Sequence[str]) -> Reading:
    """`written` is one or a list of folders and list files, as the file `path` gives them."""
    images, problems, places = [], [], set()
    for entry in map(str, written if isinstance(written, list) else [written]):
        place = find_written(entry, homes)
        if place in places:  # two entries with the same tail are two folders
            place = entry if Path(entry).is_absolute() and Path(entry).exists() else None
        places.add(place)
        if place is None:
            problems.append(Problem(path, f"{entry} does not exist", "Correct the path.", fatal=True))
        elif Path(place).is_dir():
            images += sorted(file for file in walk(place) if suffix(file) in IMAGE_SUFFIXES)
        else:
            images += _listed_images(layout.folder, place, homes, problems)
    reading = _read_images(layout, list(dict.fromkeys(images)))
    reading.problems += problems
    return reading


def _listed_images(folder: Folder, path: str, homes: Sequence[str], problems: list[Problem]) -> Iterator[str]:
    try:
        for line_number, line in read_lines(path):
            written = line.replace("\\", "/")
            if image := find_written(written, [parent(path), *homes]) or folder.image_written(path, written):
                yield image
            else:
                cause = f"line {line_number} lists {line}, which does not exist"
                problems.append(Problem(path, cause, "Add the image, or remove the line.", fatal=True))
    except BadFile as error:
        problems.append(error.at(path))


def _read_images(layout: Layout, images: Sequence[str]) -> Reading:
    reading = Reading(problems=list(layout.notes))
    used = set()
    for image in images:
        source = image
        try:
            file = _label_file(layout, image)
            source = file or image
            used.add(source)
            labels = _read_labels(layout, file, reading.problems) if file else None
            reading.entries.append(Entry(stem(image), source, image, None, labels, normalised=True))
        except BadFile as error:
            reading.problems.append(error.at(source))

    # Label files that are left over have lost their image.
    places = {parent(file) for file in used} | set(map(_labels_folder, {parent(image) for image in images}))
    for files in layout.label_files.values():
        for file in files:
            if parent(file) not in places or file in used or _is_claimed(layout, file):
                continue
            if LABEL_LINE.search(peek(file)):
                reading.entries.append(Entry(stem(file), file, None, None, [], normalised=True))
            elif not peek(file).strip():
                reading.problems.append(Problem(file, "is empty, and no image matches it", "Ignored."))

    seen = {label.name for entry in reading.entries for label in entry.labels or ()}
    numbered = (
        {class_name: int(class_name) for class_name in sorted(seen, key=int)} if not layout.names else {}
    )
    reading.categories = {class_name: index for index, class_name in enumerate(layout.names or ())} | numbered
    return reading


def _is_claimed(layout: Layout, file: str) -> bool:
    """Whether an image of any split takes its labels from `file`."""
    try:
        return any(_label_file(layout, image) == file for image in _images_for(layout.folder, file))
    except BadFile:
        return True  # reported with that image


def _labels_folder(image_folder: str) -> str:
    before, found, after = f"{image_folder}/".rpartition("/images/")
    return f"{before}/labels/{after}".rstrip("/") if found else image_folder


def _label_file(layout: Layout, image: str) -> str | None:
    for place in (_labels_folder(parent(image)), parent(image)):
        for own in (stem(image), name(image)):
            if Path(customary := f"{place}/{own}.txt").is_file():
                return customary
    # Labels in a folder of another name, unless they belong to another image of this name.
    others = {parent(other) for other in layout.folder.images_named(stem(image))} - {parent(image)}
    taken = others | {_labels_folder(place) for place in others}
    candidates = [file for file in layout.label_files.get(fold(stem(image)), ()) if parent(file) not in taken]
    return layout.folder.partner(image, candidates)


def _read_labels(layout: Layout, path: str, problems: list[Problem]) -> list[Label]:
    labels = []
    for line_number, line in read_lines(path):
        try:
            if values := line.partition("#")[0].strip(" \t,;"):
                labels.append(_label(layout, values))
        except BadFile as error:
            problems.append(error.at(f"{path}, line {line_number}"))
    return labels


def _label(layout: Layout, line: str) -> Label:
    words = re.split(r"\s*;\s*|,?\s+", line)
    index, *values = (number(word, "a value") for word in (words if len(words) > 1 else line.split(",")))
    count = len(layout.names) if layout.names else None
    if not index.is_integer() or index < 0 or (count is not None and index >= count):
        raise BadFile(
            f"class index {index:g} is out of range" + (f" 0 to {count - 1}" if count else ""),
            "Indices start at 0. Add the missing name to the class list, or correct the index.",
        )
    # A keypoint is x, y and a visibility, whose 2 no polygon's coordinate could be.
    posed = layout.keypoints or (len(values) % 3 == 1 and 2 in values[6::3])
    if len(values) == 4 or (posed and len(values) > 4):
        x, y, width, height = values[:4]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[0::2], values[1::2]
        box = (min(xs), min(ys), max(xs), max(ys))
    else:
        raise BadFile(
            f"has {len(values) + 1} values",
            "A line is 'class x y width height', or a class and a polygon's points. Remove any score column.",
        )
    if max(box) > 2:
        raise BadFile("the values look like pixels", "Divide them by the image's width and height.")
    return Label(layout.names[int(index)] if layout.names else str(int(index)), box)
