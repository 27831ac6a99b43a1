"""Formats with a label file for each image, and the lists of names that divide them into splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from frcnn.data.discovery.files import read_lines
from frcnn.data.discovery.folder import Folder, by_stem, fold, name, parent, stem, suffix
from frcnn.data.discovery.pairing import Pairing, closest
from frcnn.data.discovery.roles import ROLES, role, roles
from frcnn.data.formats.class_lists import declared_names
from frcnn.data.formats.entries import (
    Annotations,
    ImageEntry,
    SplitSource,
    files_like,
    first_that_applies,
    reporting,
    sources_by_folder,
)
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem

LIST_FOLDER = re.compile(r"(.*)/imagesets(/main)?$", re.IGNORECASE)
Read = Callable[[Sequence[str]], Annotations]


def label_files(folder: Folder, ending: str, pattern: re.Pattern[str]) -> list[str]:
    """The files that match, and their neighbours named as an image, which may be empty or damaged."""
    found = set(files_like(folder, pattern, ending))
    places = set(map(parent, found))
    return [
        path
        for path in folder.files(ending)
        if path in found or (parent(path) in places and folder.images_for(path))
    ]


def read_files(
    folder: Folder, parse: Callable[[Pairing, str], ImageEntry | None], files: Sequence[str]
) -> Annotations:
    """`parse` gives None for a file of another kind."""
    found, pairing = Annotations(class_lists=declared_names(folder)), Pairing(folder, files)
    for path in files:
        with reporting(found.problems, path):
            if entry := parse(pairing, path):
                found.entries.append(entry)
            else:
                found.problems.append(Problem(path, "is not an annotation", "Ignored as a stray file."))
    return found


def per_image_sources(
    folder: Folder, files: Sequence[str], read: Read, with_unlabelled: bool = False
) -> list[SplitSource]:
    """`with_unlabelled` adds the images beside the labelled ones, where no list says which belong."""
    if not files:
        return []
    known = by_stem(files)
    lists = [path for path in folder.files(".txt") if LIST_FOLDER.fullmatch(parent(path))]
    lists = lists or [
        path for path in folder.files(".txt") if parent(path) == folder.root and stem(path).lower() in ROLES
    ]
    void = [path for path in lists if _names_nothing(path, known)]

    def read_loose(own: Sequence[str]) -> Annotations:
        found = read(own)
        found.problems += [
            Problem(path, "lists no annotated image", "The list was ignored.") for path in void
        ]
        used = {entry.image for entry in found.entries if entry.image}
        places = {parent(image) for image in used}
        found.entries += [
            ImageEntry(stem(image), image, image, None, None)
            for image in (folder.images if with_unlabelled else ())
            if parent(image) in places and image not in used and fold(stem(image)) not in known
        ]
        return found

    listed = _listed_sources(folder, read, files, [path for path in lists if path not in void])
    return first_that_applies(listed, sources_by_folder(folder, files, read_loose))


def _names_nothing(path: str, known: dict[str, list[str]]) -> bool:
    try:
        return not any(fold(listed) in known for _, listed, _ in _listed_stems(path, known))
    except BadFile:
        return False  # reported when its split is read


def _listed_sources(
    folder: Folder, read_own: Read, files: Sequence[str], every_list: Sequence[str]
) -> list[SplitSource]:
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
            read = partial(_read_listed, folder, read_own, own, paths, everything)
            sources.append(
                SplitSource(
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
    folder: Folder, read: Read, files: Sequence[str], lists: Sequence[str], every_list: Sequence[str]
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
                    cause = f"line {line_number} lists '{listed}', which has no label file"
                    problems.append(
                        Problem(path, cause, "Add the label file, or remove the line.", fatal=True)
                    )
        except BadFile as error:
            problems += [error.at(path)] if path in lists else []
    if unlisted := [paths[0] for key, paths in known.items() if key not in anywhere]:
        cause = f"is in no split list, one of {len(unlisted)} such files"
        problems.append(Problem(unlisted[0], cause, "Left out. Add their names to a list to use them."))
    found = read(list(dict.fromkeys(chosen)))
    found.problems += problems
    return found
