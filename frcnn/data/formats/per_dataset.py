"""Shared code for the formats in which one label file covers many images, such as COCO."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from frcnn.data.discovery.files import peek
from frcnn.data.discovery.folder import Folder, name, parent, stem
from frcnn.data.discovery.pairing import find_images, moved_from
from frcnn.data.discovery.roles import role
from frcnn.data.discovery.search import FileIndex
from frcnn.data.formats.class_lists import declared_names
from frcnn.data.formats.entries import Annotations, ImageEntry, Label, SplitSource, reporting, same_labels
from frcnn.data.formats.sources import sources_from, split_file_roles, subfolder_names
from frcnn.data.problems import BadFile, Problem

MAX_FRACTION = 1.02  # boxes that are fractions of the image may reach a little outside it
ALL_FRACTIONS = "has no box coordinate above 1"


class ListedImage(NamedTuple):
    """An image as a label file lists it."""

    written: str  # its name or path
    labels: list[Label]
    size: tuple[int, int] | None = None  # the recorded height and width
    subset: str = ""  # the split that the file gives for it
    normalised: bool = False  # the boxes are fractions of the image


Parse = Callable[
    [str, Annotations], Iterable[ListedImage]
]  # adds the file's classes and problems to the second
Piece = tuple[Annotations, list[ImageEntry]]  # a file's classes and problems, and its entries in one split


def per_dataset_sources(folder: Folder, files: Sequence[str], parse: Parse) -> list[SplitSource]:
    """Return the splits of the label `files`. The user can also choose any one file or folder as a split.

    An image's split comes from the name of its label file, or else from the subset that the file gives for
    it, or else from its folder.
    """
    if not files:
        return []
    index, readable = FileIndex(folder, folder.images), set(files)
    by_role: dict[str | None, list[Piece]] = defaultdict(list)
    by_name: dict[str, list[Piece]] = defaultdict(list)
    for path, file_role in split_file_roles(folder, files).items():
        if folder.images_for(path):  # the file is named after its one image, and not after a split
            file_role = folder.role_of(path)
        found = Annotations()
        roles: dict[str | None, list[ImageEntry]] = defaultdict(list)
        places: dict[tuple[str, str], list[int]] = defaultdict(list)  # by subset and image folder
        entries = _entries(index, path, file_role, parse if path in readable else _refuse_damaged, found)
        for position, (entry, subset) in enumerate(entries):
            roles[file_role or role(subset) or folder.role_of(entry.image or path)].append(entry)
            places[subset, parent(entry.image or path)].append(position)
        for own, members in (roles or {file_role: []}).items():
            by_role[own].append((found, members))

        file_names = {stem(path), name(path), folder.relative(path), *subfolder_names(folder, parent(path))}
        names: dict[str, list[int]] = defaultdict(list, {key: [] for key in file_names})
        for (subset, place), positions in places.items():
            for key in {subset, *file_names, *subfolder_names(folder, place)} - {""}:
                names[key] += positions
        for key, positions in names.items():
            by_name[key].append((found, [entries[position][0] for position in sorted(positions)]))
    return sources_from(
        {key: partial(_joined, folder, pieces) for key, pieces in by_role.items()},
        {key: partial(_joined, folder, pieces) for key, pieces in by_name.items()},
    )


def _refuse_damaged(path: str, found: Annotations) -> Iterable[ListedImage]:
    state = (
        "holds no labels in the format of the other files" if peek(path).strip() else "is empty or unreadable"
    )
    raise BadFile(f"is named like a split, but {state}", "Restore the file, or move it out of the dataset.")


def _entries(
    index: FileIndex, path: str, own_role: str | None, parse: Parse, found: Annotations
) -> list[tuple[ImageEntry, str]]:
    """Return the entry and the subset of each image that the file `path` lists."""
    rows: list[ListedImage] = []
    with reporting(found.problems, path):
        rows = [row._replace(written=row.written.strip().replace("\\", "/")) for row in parse(path, found)]
    values = [value for row in rows if not row.normalised for label in row.labels for value in label.box]
    if fractions := bool(values) and max(values) <= MAX_FRACTION and any(value % 1 for value in values):
        found.problems.append(Problem(path, ALL_FRACTIONS, "The boxes were read as fractions of the image."))
    images = find_images(index, path, [row.written for row in rows], own_role, found.problems)
    entries = []
    for row in rows:
        source, image = f"{path}, image {row.written}", images[row.written]
        if isinstance(image, BadFile):
            found.problems.append(image.at(source))
            continue
        normalised, moved = fractions or row.normalised, moved_from(row.written, image)
        size = None if normalised else row.size
        entry = ImageEntry(
            stem(image or row.written), source, image, size, row.labels, normalised, moved, path
        )
        entries.append((entry, row.subset))
    return entries


def _joined(folder: Folder, pieces: Sequence[Piece]) -> Annotations:
    """Return the pieces as one split. An image that is listed twice with the same labels counts once."""
    joined = Annotations(class_lists=declared_names(folder))
    versions: dict[str, list[ImageEntry]] = defaultdict(list)
    for found, entries in pieces:
        joined.problems += found.problems
        joined.class_lists += found.class_lists
        joined.categories |= found.categories
        joined.ids |= found.ids
        for entry in entries:
            versions[entry.image or entry.source].append(entry)
    for own in versions.values():
        first, *others = sorted(own, key=lambda entry: len(entry.labels or ()))
        joined.entries.append(first)
        for other in others:
            if not same_labels(first, other):
                action = "Move the old labels out of the dataset, or choose one file with data.train."
                cause = f"has other labels in {first.source}"
                joined.problems.append(Problem(other.source, cause, action, fatal=True))
    return joined
