"""YOLO: a text file for each image, with class names in `data.yaml` or `classes.txt`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import peek, read_lines
from frcnn.data.discovery.folder import Folder, fold, is_within, name, parent, stem
from frcnn.data.discovery.pairing import Pairing, find_images, moved_from
from frcnn.data.discovery.roles import ROLES, role, roles
from frcnn.data.discovery.search import AmbiguousName, FileIndex, nearest
from frcnn.data.formats.class_lists import is_class_list, names_by_folder
from frcnn.data.formats.entries import (
    Annotations,
    Format,
    ImageEntry,
    Label,
    SplitSource,
    missing_image,
)
from frcnn.data.formats.sources import first_that_applies, sources_by_folder
from frcnn.data.formats.yolo_lines import Line, line_readers, read_label_lines
from frcnn.data.formats.yolo_yaml import as_written, homes_of, locate, read_yaml, yaml_names
from frcnn.data.problems import BadFile, Problem

NOT_READ = "This label file was not read."
LABEL_LINE = re.compile(r"^[^\w\n]*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
IMAGE_LINE = re.compile(r"\A\W*\S.*\.(jpe?g|png|bmp|webp|avif|tiff?)[ \t]*$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class YoloLayout:
    """What is known of a YOLO dataset before any of its splits is read."""

    folder: Folder
    config: DataSection
    yaml_file: str  # empty when there is none
    yaml: dict[str, Any]
    texts: list[str]  # the text files, except for class lists
    label_files: dict[str, list[str]] = field(default_factory=dict)  # by the image that they pair with
    ambiguous: dict[str, AmbiguousName] = field(default_factory=dict)  # by label file
    notes: list[Problem] = field(default_factory=list)  # problems that are reported with every split


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    texts = [path for path in folder.files(".txt") if not is_class_list(path)]
    named = [path for path in texts if folder.images_for(path)]
    path, content = read_yaml(folder)
    if not path and not any(LABEL_LINE.search(peek(text)) for text in named):
        return []

    layout, pairing = YoloLayout(folder, config, path, content, texts), Pairing(folder, named)
    for text in named:
        try:
            if image := pairing.image_of(text):
                layout.label_files.setdefault(image, []).append(text)
        except AmbiguousName as error:
            layout.ambiguous[text] = error
    labelled = {
        *layout.label_files,
        *(image for error in layout.ambiguous.values() for image in error.candidates),
    }
    places = set(map(parent, labelled))
    # A split whose labels are all missing is still a split, and must not be replaced by a holdout.
    bare = {"train", "val"} - {folder.role_of(image) for image in labelled}
    images = [image for image in folder.images if parent(image) in places or folder.role_of(image) in bare]
    by_folder = sources_by_folder(folder, images, partial(_read_images, layout))
    return first_that_applies(_yaml_sources(layout), _list_sources(layout), by_folder)


def _list_sources(layout: YoloLayout) -> list[SplitSource]:
    """Return a split for each of Darknet's lists of image paths, such as `train.txt`."""
    others = [text for text in layout.texts if not layout.folder.images_for(text)]
    named = roles(map(stem, others))
    return [
        SplitSource(stem(text), own, partial(_read_places, layout, text, {text: text}), (text,), not own)
        for text in others
        if IMAGE_LINE.search(peek(text))
        for own in [named[stem(text)]]
    ]


def _yaml_sources(layout: YoloLayout) -> list[SplitSource]:
    """Return the splits that the YAML file gives."""
    written = {
        key: [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for key, value in layout.yaml.items()
        if key.lower() in ROLES and value not in ("", "null", "~", [])
    }
    if not written:
        return []
    path, folder = layout.yaml_file, layout.folder
    training = [entry for key in written if ROLES[key.lower()] == "train" for entry in written[key]]
    others = [entry for entries in written.values() for entry in entries]
    places = locate(path, list(dict.fromkeys(training + others)), homes_of(path, layout.yaml))
    present = {folder.role_of(f"{place}/") for place in folder.image_folders}
    sources = []
    for key, entries in written.items():
        own, found = ROLES[key.lower()], {entry: places[entry] for entry in entries}
        source = SplitSource(own, own, partial(_read_places, layout, path, found), (key,))
        if own == "train":
            sources.append(source)
        elif own not in present and all(not places[each] and _is_template(each, own) for each in entries):
            cause = f"gives {' and '.join(entries)}, which does not exist"
            action = "The dataset was read without that split."
            layout.notes.append(Problem(path, cause, action, minor=own == "test"))
        elif all(found.values()) and set(found.values()) == set(map(places.get, training)):
            # Ultralytics requires `val`, so a dataset without a validation split repeats its training images.
            cause = f"gives the same images for {key} as for train"
            layout.notes.append(Problem(path, cause, "They are used as the training split only."))
            sources.append(source._replace(on_request=True))
        else:
            sources.append(source)
    return sources


def _is_template(entry: str, own_role: str) -> bool:
    """Return whether a path is like `../valid/images`, which exporters write even for an empty split."""
    parts = entry.replace("\\", "/").removeprefix("../").removeprefix("./").rstrip("/").split("/")
    return [role(part) for part in parts if fold(part) != "images"] == [own_role] and "." not in parts[-1]


def _read_places(layout: YoloLayout, path: str, places: dict[str, str | None]) -> Annotations:
    """Read the folders and lists of images that the file `path` gives. `places` says where each is."""
    images: dict[str, str] = {}
    problems = []
    for entry, place in places.items():
        if place is None:
            problems.append(Problem(path, f"{entry} does not exist", "Correct the path.", fatal=True))
            continue
        if not is_within(place, layout.folder.root):
            problems.append(
                Problem(path, f"{entry} is {place}, outside data.root", "Its images were read there.")
            )
        elif place != path and not as_written(path, entry, homes_of(path, layout.yaml)):
            problems.append(
                Problem(path, f"{entry} was found at {place}", "Its images were read there.", minor=True)
            )
        if Path(place).is_dir():
            images |= dict.fromkeys(layout.folder.images_under(place), "")
        else:
            images |= _listed_images(layout, place, problems)
    found = _read_images(layout, list(images))
    found.entries = [entry._replace(moved_from=images.get(entry.image or "", "")) for entry in found.entries]
    found.problems += problems
    return found


def _listed_images(layout: YoloLayout, path: str, problems: list[Problem]) -> dict[str, str]:
    """Return the images in the list `path`. Each maps to its written folder, if it was found elsewhere."""
    homes = [
        parent(path),
        *(homes_of(layout.yaml_file, layout.yaml) if layout.yaml_file else ()),
        layout.folder.root,
    ]
    try:
        lines = [(line_number, line.replace("\\", "/")) for line_number, line in read_lines(path)]
    except BadFile as error:
        problems.append(error.at(path))
        return {}
    exact = {line: as_written(path, line, homes) for _, line in lines}
    moved = {}
    if None in exact.values():
        moved = find_images(
            FileIndex(layout.folder, layout.folder.images), path, exact, role(stem(path)), problems
        )
    images = {}
    for line_number, line in lines:
        image, place = exact[line] or moved[line], f"{path}, line {line_number}"
        if image is None:
            problems.append(missing_image(place, f"lists {line}, which does not exist", layout.config))
        elif isinstance(image, BadFile):
            problems.append(image.at(place))
        else:
            images[image] = moved_from(line, image)
    return images


def _read_images(layout: YoloLayout, images: Sequence[str]) -> Annotations:
    """Read the label files of `images`, which make up one split."""
    found = Annotations(problems=list(layout.notes))
    ambiguous = {image: text for text, error in layout.ambiguous.items() for image in error.candidates}
    labels: dict[str, list[Label]] = {}  # by label file
    lines: list[Line] = []
    for image in images:
        source = image
        try:
            file = _usual_label_file(layout.folder, image)
            if not file and image in ambiguous:
                source = ambiguous[image]
                raise layout.ambiguous[source]
            if file := file or nearest(layout.folder, image, layout.label_files.get(image, ())):
                source = file
                lines += [] if file in labels else read_label_lines(file, found.problems)
                found.problems += [
                    Problem(other, f"is named like {name(image)}, whose labels are in {file}", NOT_READ)
                    for other in layout.label_files.get(image, ())
                    if other != file and LABEL_LINE.search(peek(other))
                ]
            own = labels.setdefault(file, []) if file else None
            found.entries.append(ImageEntry(stem(image), source, image, None, own, normalised=True))
        except BadFile as error:
            found.problems.append(error.at(source))
    _fill_labels(layout, lines, labels, found)
    _add_files_without_images(layout, images, labels, found)
    return found


def _fill_labels(
    layout: YoloLayout, lines: Sequence[Line], labels: dict[str, list[Label]], found: Annotations
) -> None:
    """Add the label on each line to its file's list in `labels`, and the classes and problems to `found`."""
    used: dict[str, set[int]] = {place: set() for place in map(parent, labels)}
    for line in lines:
        used[parent(line.file)].add(line.class_number)
    stated = yaml_names(layout.yaml_file, layout.yaml, found.problems)
    names = names_by_folder(layout.folder, stated, used, found)
    readers = line_readers(lines, "kpt_shape" in layout.yaml, found.problems)
    for line in lines:
        known = names[parent(line.file)]
        if line.class_number not in known:
            span = f"0 to {len(known) - 1}" if len(known) - 1 in known and 0 in known else list(known)
            cause = f"class index {line.class_number} is out of range {span}"
            fix = "Indices start at 0. Add the missing name to the class list, or correct the index."
            found.problems.append(Problem(line.place, cause, fix, fatal=True))
        elif read := readers.get(len(line.values)):
            label = read(known[line.class_number], line.values)
            if max(label.box) > 2:
                fix = "YOLO's values are fractions of the image. Divide them by the image's width and height."
                found.problems.append(Problem(line.place, "the values look like pixels", fix, fatal=True))
            else:
                labels[line.file].append(label)


def _add_files_without_images(
    layout: YoloLayout, images: Sequence[str], used: Collection[str], found: Annotations
) -> None:
    """Add the split's label files that match no image to `found`, so that they are reported."""
    places = set(map(parent, used)) | set(map(_labels_folder, set(map(parent, images))))
    paired = {file for files in layout.label_files.values() for file in files}
    for file in layout.texts:
        if file in used or file in paired:
            continue
        if file in layout.ambiguous:
            found.problems.append(Problem(file, layout.ambiguous[file].cause, NOT_READ))
        elif parent(file) not in places:
            continue
        elif LABEL_LINE.search(start := peek(file)):
            found.entries.append(ImageEntry(stem(file), file, None, None, [], normalised=True))
        elif not start.strip():
            found.problems.append(Problem(file, "is empty, and no image matches it", NOT_READ, minor=True))


def _labels_folder(image_folder: str) -> str:
    """Return the folder in which Ultralytics looks for the labels of `image_folder`."""
    before, found, after = f"{image_folder}/".rpartition("/images/")
    return f"{before}/labels/{after}".rstrip("/") if found else image_folder


def _usual_label_file(folder: Folder, image: str) -> str | None:
    """Return the image's label file if it is where Ultralytics or Darknet would look for it, or else None."""
    places, names = (_labels_folder(parent(image)), parent(image)), (stem(image), name(image))
    paths = (f"{place}/{own}.txt" for place in places for own in names)
    return next((path for path in paths if folder.has(path) and not is_class_list(path)), None)


FORMAT = Format("yolo", (".txt",), LABEL_LINE, find_sources)
