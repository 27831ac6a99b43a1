"""Shared code for the formats that have one label file for each image, such as VOC."""

import re
from collections.abc import Callable, Sequence

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder, by_stem, fold, parent, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.class_lists import declared_names
from frcnn.data.formats.entries import Annotations, ImageEntry, SplitSource, reporting
from frcnn.data.formats.sources import files_like, first_that_applies, sources_by_folder
from frcnn.data.formats.split_lists import Read, listed_sources
from frcnn.data.problems import Problem

# Reads one label file, and may add to the problems. It returns None for a file that holds something else.
ParseFile = Callable[[Pairing, str, list[Problem]], ImageEntry | None]


def label_files(folder: Folder, ending: str, pattern: re.Pattern[str]) -> list[str]:
    """Return the files that match `pattern`, and the files beside them that are named like an image.

    The second kind may be empty or damaged, and must be read all the same.
    """
    found = set(files_like(folder, pattern, ending))
    places = set(map(parent, found))
    return [
        path
        for path in folder.files(ending)
        if path in found or (parent(path) in places and folder.images_for(path))
    ]


def read_files(folder: Folder, parse: ParseFile, files: Sequence[str]) -> Annotations:
    """Return the entries that `parse` reads from `files`, and a problem for each unreadable file."""
    found, pairing = Annotations(class_lists=declared_names(folder)), Pairing(folder, files)
    for path in files:
        with reporting(found.problems, path):
            if entry := parse(pairing, path, found.problems):
                found.entries.append(entry)
            else:
                found.problems.append(Problem(path, "is not a label file", "It was not read.", minor=True))
    return found


def per_image_sources(
    folder: Folder, config: DataSection, files: Sequence[str], read: Read, with_unlabelled: bool = False
) -> list[SplitSource]:
    """Return the splits of the label `files`, which come from split lists or else from folder names.

    With `with_unlabelled`, a split that has no list also gets the unlabelled images in its image folders.
    """
    if not files:
        return []
    known = by_stem(files)
    listed, ignored_lists = listed_sources(folder, config, files, read)

    def read_without_list(own: Sequence[str]) -> Annotations:
        found = read(own)
        found.problems += ignored_lists
        used = {entry.image for entry in found.entries if entry.image}
        places = {parent(image) for image in used}
        found.entries += [
            ImageEntry(stem(image), image, image, None, None)
            for image in (folder.images if with_unlabelled else ())
            if parent(image) in places and image not in used and fold(stem(image)) not in known
        ]
        return found

    return first_that_applies(listed, sources_by_folder(folder, files, read_without_list))
