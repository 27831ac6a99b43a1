"""PASCAL VOC: one XML file for each image, with or without the devkit's split lists."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from lxml import etree

from frcnn.data.files import flag, number, optional_number, peek, read_lines, read_xml
from frcnn.data.folder import Folder, by_stem, fold, name, parent, stem, suffix
from frcnn.data.formats.class_lists import declared_names
from frcnn.data.formats.entries import (
    Annotations,
    Entry,
    Format,
    Label,
    Source,
    first_that_applies,
    sources_by_folder,
    upright_box,
)
from frcnn.data.images import IMAGE_SUFFIXES
from frcnn.data.pairing import Pairing, closest
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box
from frcnn.data.roles import ROLES, role, roles

ANNOTATION_TAG = re.compile(r"<annotation[\s>/]")
LIST_FOLDER = re.compile(r"(.*)/imagesets(/main)?$", re.IGNORECASE)


def find_sources(folder: Folder) -> list[Source]:
    files = _annotation_files(folder)
    if not files:
        return []
    known = by_stem(files)
    lists = [path for path in folder.files(".txt") if LIST_FOLDER.fullmatch(parent(path))]
    lists = lists or [
        path for path in folder.files(".txt") if parent(path) == folder.root and stem(path).lower() in ROLES
    ]
    void = [path for path in lists if _names_nothing(path, known)]
    listed = _listed_sources(folder, files, [path for path in lists if path not in void])
    notes = [Problem(path, "lists no annotated image", "The list was ignored.") for path in void]
    loose = sources_by_folder(folder, files, partial(_read_loose, folder, files, notes))
    return first_that_applies(listed, loose)


def _annotation_files(folder: Folder) -> list[str]:
    """Every XML file of a folder that holds annotations, so that a damaged one is reported."""
    files = folder.files(".xml")
    places: set[str] = set()
    for path in files:
        if parent(path) not in places and ANNOTATION_TAG.search(peek(path)):
            places.add(parent(path))
    if places:
        places |= {parent(path) for path in files if folder.images_for(path)}
    return [path for path in files if parent(path) in places]


def _names_nothing(path: str, known: dict[str, list[str]]) -> bool:
    try:
        return not any(fold(listed) in known for _, listed, _ in _listed_stems(path, known))
    except BadFile:
        return False  # reported when its split is read


def _listed_sources(folder: Folder, files: Sequence[str], every_list: Sequence[str]) -> list[Source]:
    lists_by_home = defaultdict(list)
    for path in every_list:
        lists_by_home[LIST_FOLDER.sub(r"\1", parent(path))].append(path)

    sources = []
    for home, lists in lists_by_home.items():
        own = [path for path in files if path.startswith(f"{home}/")]
        prefix = f"{folder.relative(home)}/".lstrip("/")
        # Lists by class, such as dog_train.txt, make up a split only where it has no list of its own.
        splits = {stem(path): [path] for path in lists}
        by_class = defaultdict(list)
        for path in lists:
            if "_" in stem(path) and role(stem(path).rpartition("_")[2]):
                by_class[stem(path).rpartition("_")[2]].append(path)
        parts = {stem(path) for paths in by_class.values() for path in paths}
        everything = [
            path for key, paths in (by_class | splits).items() if key not in parts for path in paths
        ]
        named = roles(splits)
        for key, paths in (by_class | splits).items():
            aliases = [key, f"{name(home)}/{key}", *(paths if len(paths) == 1 else ())]
            if not re.fullmatch(r"VOC\d{4}", name(home)):  # one year's files under a name of the user's
                aliases.append(f"VOC2007/{key}")
            read = partial(_read_listed, folder, own, paths, everything)
            sources.append(
                Source(
                    prefix + key, named.get(key) or role(key), read, tuple(aliases), on_request=key in parts
                )
            )
    return sources


def _listed_stems(path: str, known: dict[str, list[str]]) -> Iterator[tuple[int, str, str]]:
    """A line is an id, a file name or a path, and may end in the -1, 0 or 1 of a list by class.

    Gives each line's number, the stem that it names, and any folder before that.
    """
    for line_number, line in read_lines(path):
        place, _, whole = line.replace("\\", "/").rpartition("/")
        forms = [
            stem(form) if suffix(form) in IMAGE_SUFFIXES | {".xml"} and fold(form) not in known else form
            for form in (whole, re.sub(r"\s+(-1|0|1)$", "", whole))
        ]
        yield line_number, forms[0] if fold(forms[0]) in known else forms[1], place


def _read_listed(
    folder: Folder, files: Sequence[str], lists: Sequence[str], every_list: Sequence[str]
) -> Annotations:
    known = by_stem(files)
    problems, chosen = [], []
    anywhere: set[str] = set()
    for path in dict.fromkeys([*lists, *every_list]):
        try:
            stems = list(_listed_stems(path, known))
            anywhere.update(fold(listed) for _, listed, _ in stems)
            for line_number, listed, place in stems if path in lists else ():
                written = f"{place or 'Annotations'}/{listed}.xml"
                if file := closest(folder, path, known.get(fold(listed), ()), written):
                    chosen.append(file)
                else:
                    cause = f"line {line_number} lists '{listed}', which has no XML file"
                    problems.append(Problem(path, cause, "Add the XML file, or remove the line.", fatal=True))
        except BadFile as error:
            problems += [error.at(path)] if path in lists else []
    if unlisted := [paths[0] for key, paths in known.items() if key not in anywhere]:
        cause = f"is in no split list, one of {len(unlisted)} such files"
        problems.append(Problem(unlisted[0], cause, "Left out. Add their names to a list to use them."))
    found = _read_files(folder, list(dict.fromkeys(chosen)))
    found.problems += problems
    return found


def _read_loose(
    folder: Folder, every_file: Sequence[str], notes: list[Problem], files: Sequence[str]
) -> Annotations:
    found = _read_files(folder, files)
    found.problems += notes
    used = {entry.image for entry in found.entries if entry.image}
    places, labelled = {parent(image) for image in used}, by_stem(every_file)
    found.entries += [
        Entry(stem(image), image, image, None, None)
        for image in folder.images
        if parent(image) in places and image not in used and fold(stem(image)) not in labelled
    ]
    return found


def _read_files(folder: Folder, files: Sequence[str]) -> Annotations:
    found, pairing = Annotations(class_lists=declared_names(folder)), Pairing(folder, files)
    for path in files:
        try:
            root = read_xml(path)
            if etree.QName(root).localname == "annotation":
                found.entries.append(_entry(pairing, path, root))
            else:
                found.problems.append(Problem(path, "is not a VOC annotation", "Ignored as a stray file."))
        except BadFile as error:
            found.problems.append(error.at(path))
    return found


def _entry(pairing: Pairing, path: str, root: etree._Element) -> Entry:
    fields = _children(root)
    image = pairing.image_of(path, _text(fields.get("filename")).replace("\\", "/"))
    size = _children(fields.get("size"))
    height, width = (round(number(_text(size.get(key)) or 0, key)) for key in ("height", "width"))
    objects = [_label(element) for element in root.iterdescendants("{*}object", "{*}Object", "{*}OBJECT")]
    corners = [value for label, _ in objects for value in label.box]
    if corners and max(corners) <= 1 and not all(value.is_integer() for value in corners):
        return Entry(stem(path), path, image, None, [label for label, _ in objects], normalised=True)
    labels = [label._replace(box=_continuous(label.box, degrees)) for label, degrees in objects]
    return Entry(stem(path), path, image, (height, width) if height > 0 and width > 0 else None, labels)


def _label(element: etree._Element) -> tuple[Label, float]:
    """With its corners as written, and the degrees by which CVAT turns it."""
    fields = _children(element)  # direct children only: the boxes of <part> are not objects
    where = f"the object at line {element.sourceline}"
    class_name = _text(fields.get("name"))
    if not class_name or "bndbox" not in fields:
        missing = "bndbox" if class_name else "name"
        raise BadFile(f"{where} has no <{missing}>", "Complete that object, or remove it.")
    corners = _children(fields["bndbox"])
    x1, y1, x2, y2 = (
        number(_text(corners.get(key)), f"{key} of {where}") for key in ("xmin", "ymin", "xmax", "ymax")
    )
    attributes = map(_children, fields.get("attributes", ()))
    turns = (_text(each.get("value")) for each in attributes if _text(each.get("name")) == "rotation")
    label = Label(class_name, (x1, y1, x2, y2), difficult=flag(_text(fields.get("difficult"))))
    return label, sum(map(optional_number, turns))


def _continuous(box: Box, degrees: float) -> Box:
    """VOC counts pixels from 1 and includes both ends. The smaller corner moves, whichever comes first."""
    x1, y1, x2, y2 = box
    x1, x2 = (x1 - 1, x2) if x1 <= x2 else (x1, x2 - 1)
    y1, y2 = (y1 - 1, y2) if y1 <= y2 else (y1, y2 - 1)
    return upright_box((x1, y1, x2, y2), degrees) if degrees else (x1, y1, x2, y2)


def _children(element: etree._Element | None) -> dict[str, etree._Element]:
    if element is None:
        return {}
    return {child.tag.rpartition("}")[2].lower(): child for child in element.iterchildren(etree.Element)}


def _text(element: etree._Element | None) -> str:
    return "" if element is None else (element.text or "").strip()


FORMAT = Format("voc", ".xml", re.compile(r"<bndbox[\s>]", re.IGNORECASE), find_sources)
