"""YOLO: a text file for each image, with class names in `data.yaml` or `classes.txt`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import peek, read_lines
from frcnn.data.discovery.folder import Folder, fold, is_within, name, parent, stem
from frcnn.data.discovery.pairing import Pairing, closest, find_images, moved_from
from frcnn.data.discovery.roles import ROLES, role, roles
from frcnn.data.formats.class_lists import class_list_file, is_class_list, names_by_folder
from frcnn.data.formats.entries import (
    Annotations,
    Files,
    Format,
    ImageEntry,
    Label,
    Prelabelled,
    SplitSource,
    first_that_applies,
    sources_by_folder,
)
from frcnn.data.formats.yolo_lines import box_readers, polygon_box, read_label_lines
from frcnn.data.formats.yolo_yaml import as_written, homes_of, locate, read_yaml, yaml_names
from frcnn.data.problems import BadFile, Problem

LABEL_LINE = re.compile(r"^[^\w\n]*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
IMAGE_LINE = re.compile(r"\A\W*\S.*\.(jpe?g|png|bmp|webp|avif|tiff?)[ \t]*$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class YoloLayout:
    folder: Folder
    yaml_file: str  # empty when there is none
    yaml: dict[str, Any]
    texts: list[str]
    label_files: dict[str, list[str]]  # by the image that they pair with
    ambiguous: dict[str, Problem]  # by image, a label file that could belong with it or with another
    notes: list[Problem]


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    texts = [path for path in folder.files(".txt") if not is_class_list(path)]
    named = [path for path in texts if folder.images_for(path)]
    path, content = read_yaml(folder)
    if not path and not any(LABEL_LINE.search(peek(text)) for text in named):
        return []

    layout, pairing = (
        YoloLayout(folder, path, content, texts, defaultdict(list), {}, []),
        Pairing(folder, named),
    )
    for text in named:
        try:
            if image := pairing.image_of(text):
                layout.label_files[image].append(text)
        except BadFile as error:
            layout.ambiguous.update(dict.fromkeys(folder.images_for(text), error.at(text)))
    # Darknet's lists of image paths, such as train.txt.
    lists = [text for text in texts if not folder.images_for(text) and IMAGE_LINE.search(peek(text))]
    list_roles = roles(map(stem, lists))
    listed = [
        SplitSource(stem(text), own, partial(_read_places, layout, text, {text: text}), (text,), not own)
        for text in lists
        for own in [list_roles[stem(text)]]
    ]
    labelled = {*layout.label_files, *layout.ambiguous}
    places = set(map(parent, labelled))
    # A split whose labels are all missing is still a split, and is not replaced by a holdout.
    bare = {"train", "val"} - {folder.role_of(image) for image in labelled}
    images = [image for image in folder.images if parent(image) in places or folder.role_of(image) in bare]
    by_folder = sources_by_folder(folder, images, partial(_read_images, layout))
    return first_that_applies(_yaml_sources(layout), listed, by_folder)


def _yaml_sources(layout: YoloLayout) -> list[SplitSource]:
    written = {
        key: [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for key, value in layout.yaml.items()
        if key.lower() in ROLES and value not in ("", "null", "~", [])
    }
    if not written:
        return []
    path, folder = layout.yaml_file, layout.folder
    in_order = sorted(written, key=lambda key: ROLES[key.lower()] != "train")
    places = locate(path, [entry for key in in_order for entry in written[key]], homes_of(path, layout.yaml))
    present = {folder.role_of(f"{place}/") for place in folder.image_folders}
    sources = []
    for key, entries in written.items():
        own = ROLES[key.lower()]
        if (
            own != "train"
            and own not in present
            and all(not places[e] and _is_template(e, own) for e in entries)
        ):
            cause = f"names {' and '.join(entries)}, which does not exist"
            layout.notes.append(Problem(path, cause, "The dataset was read without that split."))
        else:
            read = partial(_read_places, layout, path, {entry: places[entry] for entry in entries})
            sources.append(SplitSource(own, own, read, (key,)))
    return sources


def _is_template(entry: str, own_role: str) -> bool:
    """Exporters write a line such as `val: ../valid/images` whether or not the split has images."""
    parts = entry.replace("\\", "/").removeprefix("../").removeprefix("./").rstrip("/").split("/")
    return [role(part) for part in parts if fold(part) != "images"] == [own_role] and "." not in parts[-1]


def _read_places(layout: YoloLayout, path: str, places: dict[str, str | None]) -> Annotations:
    """`places` has the folders and list files that the file `path` names, with where they were found."""
    images: dict[str, str] = {}
    problems = []
    for entry, place in places.items():
        if place is None:
            problems.append(Problem(path, f"{entry} does not exist", "Correct the path.", fatal=True))
            continue
        if not is_within(place, layout.folder.root):
            problems.append(Problem(path, f"{entry} is {place}, outside data.root", "It was read there."))
        elif place != path and not as_written(path, entry, homes_of(path, layout.yaml)):
            problems.append(Problem(path, f"{entry} was found at {place}", "It was read there."))
        if Path(place).is_dir():
            images |= dict.fromkeys(layout.folder.images_under(place), "")
        else:
            images |= _listed_images(layout, place, problems)
    found = _read_images(layout, list(images))
    found.entries = [entry._replace(moved_from=images.get(entry.image or "", "")) for entry in found.entries]
    found.problems += problems
    return found


def _listed_images(layout: YoloLayout, path: str, problems: list[Problem]) -> dict[str, str]:
    """Each image, with the folder that the list gives for it where it was found in another."""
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
    moved = (
        find_images(layout.folder, path, exact, role(stem(path)), problems) if None in exact.values() else {}
    )
    images = {}
    for line_number, line in lines:
        image = (
            exact[line]
            or moved[line]
            or BadFile(f"lists {line}, which does not exist", "Add the image, or remove the line.")
        )
        if isinstance(image, BadFile):
            problems.append(image.at(f"{path}, line {line_number}"))
        else:
            images[image] = moved_from(line, image)
    return images


def _read_images(layout: YoloLayout, images: Sequence[str]) -> Annotations:
    found = Annotations(problems=list(layout.notes))
    labels: dict[str, list[Label]] = {}  # by file
    lines = []
    for image in images:
        source = image
        try:
            if file := _label_file(layout, image):
                source = file
                lines += [] if file in labels else read_label_lines(file, found.problems)
                found.problems += [
                    Problem(other, f"is named as {name(image)}, whose labels are {file}", "It was not read.")
                    for other in layout.label_files.get(image, ())
                    if other != file and LABEL_LINE.search(peek(other))
                ]
            own = labels.setdefault(file, []) if file else None
            found.entries.append(ImageEntry(stem(image), source, image, None, own, normalised=True))
        except BadFile as error:
            found.problems.append(error.at(source))

    used: dict[str, set[int]] = {place: set() for place in map(parent, labels)}
    for line in lines:
        used[parent(line.file)].add(line.class_number)
    names = names_by_folder(
        layout.folder, yaml_names(layout.yaml_file, layout.yaml, found.problems), used, found
    )
    readers = box_readers(lines, "kpt_shape" in layout.yaml, found.problems)
    for line in lines:
        known = names[parent(line.file)]
        if line.class_number not in known:
            span = f"0 to {len(known) - 1}" if len(known) - 1 in known and 0 in known else list(known)
            fix = "Indices start at 0. Add the missing name to the class list, or correct the index."
            found.problems.append(
                Problem(line.place, f"class index {line.class_number} is out of range {span}", fix, True)
            )
        elif read_box := readers.get(len(line.values)):
            if max(box := read_box(line.values)) > 2:
                fix = "Divide them by the image's width and height."
                found.problems.append(Problem(line.place, "the values look like pixels", fix, True))
            else:
                shape = "polygon" if read_box is polygon_box else "box"
                labels[line.file].append(Label(known[line.class_number], box, shape=shape))
    _add_leftovers(layout, images, labels, found)
    return found


def _add_leftovers(
    layout: YoloLayout, images: Sequence[str], used: dict[str, Any], found: Annotations
) -> None:
    """Label files in this split's folders that have lost their image."""
    places = set(map(parent, used)) | set(map(_labels_folder, set(map(parent, images))))
    paired = {file for files in layout.label_files.values() for file in files}
    paired |= {problem.file for problem in layout.ambiguous.values()}
    for file in layout.texts:
        if parent(file) not in places or file in used or file in paired:
            continue
        if LABEL_LINE.search(start := peek(file)):
            found.entries.append(ImageEntry(stem(file), file, None, None, [], normalised=True))
        elif not start.strip():
            found.problems.append(Problem(file, "is empty, and no image matches it", "Ignored."))


def _labels_folder(image_folder: str) -> str:
    before, found, after = f"{image_folder}/".rpartition("/images/")
    return f"{before}/labels/{after}".rstrip("/") if found else image_folder


def _label_file(layout: YoloLayout, image: str) -> str | None:
    for place in (_labels_folder(parent(image)), parent(image)):
        for own in (stem(image), name(image)):
            if layout.folder.has(customary := f"{place}/{own}.txt") and not is_class_list(customary):
                return customary
    if problem := layout.ambiguous.get(image):
        raise BadFile(f"{layout.folder.relative(problem.file)} {problem.cause}", problem.action)
    return closest(layout.folder, image, layout.label_files.get(image, ()), "")


def write(images: Sequence[Prelabelled], classes: Sequence[str]) -> Files:
    yield class_list_file(classes)
    content = {"train": "images", "nc": len(classes), "names": dict(enumerate(classes))}
    yield "data.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    for image in images:
        lines = (
            f"{classes.index(class_name)} {(x1 + x2) / 2 / image.width:.7f} "
            f"{(y1 + y2) / 2 / image.height:.7f} "
            f"{(x2 - x1) / image.width:.7f} {(y2 - y1) / image.height:.7f}\n"
            for class_name, (x1, y1, x2, y2), _ in image.rows(classes)
        )
        yield f"labels/{image.name.rpartition('.')[0]}.txt", "".join(lines)


FORMAT = Format("yolo", (".txt",), LABEL_LINE, find_sources, write)
