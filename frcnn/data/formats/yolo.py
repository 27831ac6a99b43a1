"""YOLO: a text file for each image, with class names in `data.yaml` or `classes.txt`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from frcnn.config.loading import describe_yaml_error
from frcnn.data.files import number, peek, read_lines, read_text
from frcnn.data.folder import Folder, by_stem, fold, name, parent, role, stem, suffix, walk
from frcnn.data.formats.entries import Entry, Label, Reading, Source, sources_by_folder
from frcnn.data.images import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem
from frcnn.errors import UserError

LABEL_LINE = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+\d.eE,]+){4}", re.MULTILINE)
NAMES_KEY = re.compile(rb"""(^|[{,])\W*names["']?\s*:""", re.MULTILINE)
NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
MAX_YAML_BYTES = 4 << 20


@dataclass(frozen=True)
class Layout:
    folder: Folder
    label_files: dict[str, list[str]]  # by stem
    names: list[str] | None
    keypoints: bool  # the numbers after the box are keypoints, not a polygon
    notes: list[Problem]


def find_sources(folder: Folder) -> list[Source]:
    texts = [path for path in folder.files(".txt") if fold(name(path)) not in NAME_FILES]
    descriptions = [path for path in folder.files(".yaml", ".yml") if NAMES_KEY.search(peek(path))]
    paired = [path for path in texts if folder.images_named(stem(path))]
    if not descriptions and not any(LABEL_LINE.search(peek(path)) for path in paired):
        return []

    path, description = _description(folder, descriptions)
    names, notes = _class_names(folder, path, description)
    layout = Layout(folder, by_stem(texts), names, "kpt_shape" in description, notes)
    described = [
        Source(role(key) or key, role(key), partial(_read_described, layout, path, description, key), (key,))
        for key in ("train", "val", "valid", "test")
        if description.get(key) not in (None, "", "null", "~")
    ]
    labelled = {parent(image) for text in paired for image in folder.images_named(stem(text))}
    images = [image for image in folder.images if parent(image) in labelled]
    loose = sources_by_folder(folder, images, partial(_read_images, layout))
    return described + [source._replace(on_request=True) for source in loose] if described else loose


def _description(folder: Folder, paths: Sequence[str]) -> tuple[str, dict[str, Any]]:
    if not paths:
        return "", {}
    top = [path for path in paths if path.count("/") == min(other.count("/") for other in paths)]
    chosen = [path for path in top if fold(stem(path)) == "data"] or top
    if len(chosen) > 1:
        raise UserError(
            f"{' and '.join(chosen)} each describe a YOLO dataset. Point data.root at one dataset, or name "
            "the right file data.yaml."
        )
    try:
        # The base loader keeps a class called `no` or `007` as text.
        description = yaml.load(read_text(chosen[0], MAX_YAML_BYTES), Loader=yaml.BaseLoader)
    except BadFile as error:
        raise UserError(f"{chosen[0]}: {error}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{chosen[0]}: {describe_yaml_error(error)}") from error
    return chosen[0], description if isinstance(description, dict) else {}


def _class_names(
    folder: Folder, path: str, description: dict[str, Any]
) -> tuple[list[str] | None, list[Problem]]:
    if "names" in description:
        names = _described_names(path, description["names"])
        if description.get("nc", str(len(names))) != str(len(names)):
            cause = f"nc is {description['nc']}, but there are {len(names)} names"
            return names, [Problem(path, cause, "The names were used.")]
    else:
        files = [p for p in folder.files(".txt", ".names", ".labels") if fold(name(p)) in NAME_FILES]
        files += folder.files(".names")
        if not files:
            cause = "has no data.yaml or classes.txt"
            return None, [Problem(folder.root, cause, "The class numbers were used as names.")]
        lists = {file: _listed_names(file) for file in files}
        path, names = max(lists.items(), key=lambda item: len(item[1]))
        for other, other_names in lists.items():
            if other_names != names[: len(other_names)]:
                raise UserError(f"{path} and {other} number the classes differently. Keep one order.")
    if len(set(names)) < len(names):
        twice = next(class_name for class_name in names if names.count(class_name) > 1)
        return names, [Problem(path, f"the class '{twice}' has two numbers", "They were merged.")]
    return names, []


def _listed_names(path: str) -> list[str]:
    try:
        return [line for _, line in read_lines(path)]
    except BadFile as error:
        raise UserError(f"{path}: {error}") from error


def _described_names(path: str, names: Any) -> list[str]:
    if isinstance(names, dict) and set(names) == {str(index) for index in range(len(names))}:
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(class_name, str) for class_name in names):
        raise UserError(f"{path}: 'names' must be a list of names, or a mapping from 0, 1, 2 and so on.")
    return [class_name.strip() for class_name in names]


def _find(written: str, homes: Sequence[str]) -> str | None:
    """Where a written path is today. It may come from another machine, so its tail is tried in `homes`."""
    written = written.strip().replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = ["/".join(parts[i:]) for i in range(len(parts))] or [""]
    near = [Path(home, tail) for tail in tails for home in homes]
    as_written = [Path(home, written) for home in homes]
    places = near[: len(homes)] + as_written + near if written.startswith("..") else near + as_written
    return next((place.as_posix() for place in places if place.exists()), None)


def _read_described(layout: Layout, path: str, description: dict[str, Any], key: str) -> Reading:
    homes = [parent(path)]
    homes += filter(None, [_find(str(description.get("path", "")), homes)])
    written = description[key]
    images, problems = [], []
    for entry in map(str, written if isinstance(written, list) else [written]):
        place = _find(entry, homes)
        if place is None:
            problems.append(Problem(path, f"{key}: {entry} does not exist", "Correct the path.", fatal=True))
        elif Path(place).is_dir():
            images += sorted(file for file in walk(place) if suffix(file) in IMAGE_SUFFIXES)
        else:
            try:
                for line_number, line in read_lines(place):
                    if image := _find(line, [parent(place), *homes]):
                        images.append(image)
                    else:
                        cause = f"line {line_number} lists {line}, which does not exist"
                        problems.append(
                            Problem(place, cause, "Add the image, or remove the line.", fatal=True)
                        )
            except BadFile as error:
                problems.append(error.at(place))
    reading = _read_images(layout, list(dict.fromkeys(images)))
    reading.problems += problems
    return reading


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
    folder = layout.folder
    image_places = {parent(image) for image in images}
    places = {parent(file) for file in used} | {_labels_folder(place) for place in image_places}
    for files in layout.label_files.values():
        for file in files:
            if (
                parent(file) not in places
                or file in used
                or folder.beside(file, folder.images_named(stem(file)))
            ):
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


def _labels_folder(image_folder: str) -> str:
    before, found, after = f"{image_folder}/".rpartition("/images/")
    return f"{before}/labels/{after}".rstrip("/") if found else image_folder


def _label_file(layout: Layout, image: str) -> str | None:
    for place in (_labels_folder(parent(image)), parent(image)):
        if Path(customary := f"{place}/{stem(image)}.txt").is_file():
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
    if len(values) == 4 or (layout.keypoints and len(values) > 4):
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
