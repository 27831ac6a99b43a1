"""Lists such as `train.txt`, which divide a format with one label file for each image into splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import read_lines
from frcnn.data.discovery.folder import Folder, ancestors, by_stem, fold, name, parent, stem, suffix
from frcnn.data.discovery.roles import role, roles
from frcnn.data.discovery.search import FileIndex, Search
from frcnn.data.formats.class_lists import is_class_list
from frcnn.data.formats.entries import Annotations, ImageEntry, SplitSource, missing_image
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile, Problem

LIST_FOLDER = re.compile(r"(.*)/imagesets(/main|/segmentation)?$", re.IGNORECASE)
LISTED_SUFFIXES = IMAGE_SUFFIXES | {".xml"}
Read = Callable[[Sequence[str]], Annotations]  # reads the given label files


class ListLine(NamedTuple):
    number: int
    stem: str
    folder: str  # the part of the line before the name, which may be empty


def unwanted_lists(folder: Folder, for_shapes: bool) -> set[str]:
    """Return the lists in VOC's `ImageSets` that belong to another task.

    Only some of the devkit's images have masks, and `ImageSets/Segmentation` divides those into splits.
    """
    lists = {path for path in folder.files(".txt") if LIST_FOLDER.fullmatch(parent(path))}
    of_masks = {path for path in lists if fold(name(parent(path))) == "segmentation"}
    if not for_shapes and folder.files(".xml"):
        return of_masks
    homes = {parent(parent(path)) for path in of_masks}
    return {path for path in lists - of_masks if homes.intersection(ancestors(path))}


def listed_sources(
    folder: Folder, config: DataSection, files: Sequence[str], read: Read
) -> tuple[list[SplitSource], list[Problem]]:
    """Return the splits that lists make of the label `files`, and a problem for each list that is ignored.

    The lists are those in `ImageSets`, or else the text files at the top of the dataset.
    """
    texts, known = folder.files(".txt"), by_stem(files)
    lists = [path for path in texts if LIST_FOLDER.fullmatch(parent(path))]
    unnamed: set[str] = set()  # text files that are not named for a split, and so may be anything
    if not lists:
        top = set(filter(lambda path: parent(path) == folder.root, texts)) - set(files)
        lists = sorted(path for path in top if not folder.images_for(path) and not is_class_list(path))
        unnamed = {path for path, own in folder.file_roles(lists).items() if not own}

    lists_by_home, ignored = defaultdict(list), []
    for path in lists:
        try:
            is_a_list = any(fold(line.stem) in known for line in _read_list(path, known))
        except BadFile:
            is_a_list = path not in unnamed  # the fault is reported when the split is read
        if is_a_list:
            lists_by_home[LIST_FOLDER.sub(r"\1", parent(path))].append(path)
        elif path not in unnamed:
            ignored.append(Problem(path, "lists no labelled image", "The list was ignored."))

    files_by_home = defaultdict(list)
    for path in files if lists_by_home else ():
        for home in lists_by_home.keys() & ancestors(path):
            files_by_home[home].append(path)
    sources = []
    named = roles(map(stem, lists))
    for home, own in lists_by_home.items():
        splits, by_class = _splits_of(own, unnamed)
        every_list = [path for key, paths in splits.items() if key not in by_class for path in paths]
        read_lists = partial(_read_listed, folder, config, read, files_by_home[home], every_list)
        for key, paths in splits.items():
            aliases = [key, f"{name(home)}/{key}", *(paths if len(paths) == 1 else ())]
            if not re.fullmatch(r"VOC\d{4}", name(home)):  # one year of the devkit, which the user renamed
                aliases.append(f"VOC2007/{key}")
            title, own_role = f"{folder.relative(home)}/{key}".lstrip("/"), named.get(key) or role(key)
            on_request = key in by_class or unnamed.issuperset(paths)
            sources.append(
                SplitSource(title, own_role, partial(read_lists, paths), tuple(aliases), on_request)
            )
    return sources, ignored


def _splits_of(lists: Sequence[str], unnamed: set[str]) -> tuple[dict[str, list[str]], set[str]]:
    """Return the lists of each split, and the names of the lists for one class, such as `dog_train`.

    The lists for single classes together make up a split, if that split has no list of its own.
    """
    by_class = defaultdict(list)
    for path in lists:
        _, underscore, last = stem(path).rpartition("_")
        if underscore and role(last) and path not in unnamed:
            by_class[last].append(path)
    splits = by_class | {stem(path): [path] for path in lists}
    return splits, {stem(path) for paths in by_class.values() for path in paths}


def _read_list(path: str, known: dict[str, list[str]]) -> Iterator[ListLine]:
    """Yield a list's lines. Each is an id, a file name or a path, and may end in VOC's flag -1, 0 or 1."""
    for line_number, line in read_lines(path):
        place, _, whole = line.replace("\\", "/").rpartition("/")
        with_flag, without_flag = (
            stem(form) if suffix(form) in LISTED_SUFFIXES and fold(form) not in known else form
            for form in (whole, re.sub(r"\s+(-1|0|1)$", "", whole))
        )
        yield ListLine(line_number, with_flag if fold(with_flag) in known else without_flag, place)


def _read_listed(
    folder: Folder,
    config: DataSection,
    read: Read,
    files: Sequence[str],
    every_list: Sequence[str],
    lists: Sequence[str],
) -> Annotations:
    """Read those of the label `files` that are in `lists`, and report the files that are in no list."""
    index, missing = FileIndex(folder, files), Annotations()
    chosen: list[str] = []
    in_some_list: set[str] = set()
    for path in dict.fromkeys([*lists, *every_list]):
        try:
            lines = list(_read_list(path, index.by_stem))
            in_some_list.update(fold(line.stem) for line in lines)
            chosen += _find_label_files(index, config, path, lines, missing) if path in lists else ()
        except BadFile as error:
            missing.problems += [error.at(path)] if path in lists else []
    if unlisted := [paths[0] for key, paths in index.by_stem.items() if key not in in_some_list]:
        cause = f"is in no split list ({len(unlisted)} of the label files are in none)"
        action = "Such files are left out. To use them, add their names to a list."
        missing.problems.append(Problem(unlisted[0], cause, action))
    found = read(list(dict.fromkeys(chosen)))
    found.entries += missing.entries
    found.problems += missing.problems
    return found


def _find_label_files(
    index: FileIndex, config: DataSection, path: str, lines: Sequence[ListLine], missing: Annotations
) -> Iterator[str]:
    """Yield the label file of each line of the list `path`. Lines that have none are added to `missing`."""
    home, stems = LIST_FOLDER.sub(r"\1", parent(path)), defaultdict(set)
    for line in lines:
        stems[line.folder].add(fold(line.stem))
    searches = {
        place: Search(index, f"{home}/{place}/" if place else path, own, None) for place, own in stems.items()
    }
    for line in lines:
        if file := searches[line.folder].find(fold(line.stem), f"{line.stem}.xml"):
            yield file
            continue
        images, cause = index.folder.images_named(line.stem), f"line {line.number} lists '{line.stem}'"
        if len(images) == 1 and config.on_unlabelled:
            missing.entries.append(ImageEntry(stem(images[0]), images[0], images[0], None, None))
        else:
            lacking = "no label file" if images else "no image and no label file"
            missing.problems.append(missing_image(path, f"{cause}, which has {lacking}", config))
