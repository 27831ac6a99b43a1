"""Formats whose files each label many images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from frcnn.data.discovery.folder import Folder, name, parent, stem
from frcnn.data.discovery.pairing import find_images, moved_from
from frcnn.data.discovery.roles import role
from frcnn.data.formats.class_lists import declared_names
from frcnn.data.formats.entries import Annotations, ImageEntry, Label, SplitSource, reporting
from frcnn.data.problems import BadFile, Problem


class Listed(NamedTuple):
    """An image as such a file gives it."""

    written: str  # its name or path
    labels: list[Label]
    size: Sequence[float] = (0, 0)  # height and width
    subset: str = ""
    normalised: bool = False


Parse = Callable[[str, Annotations], Iterable[Listed]]  # adds a file's classes and problems to the second
Piece = tuple[Annotations, list[ImageEntry]]  # a file, and those of its entries that are in one split


def per_dataset_sources(folder: Folder, files: Sequence[str], parse: Parse) -> list[SplitSource]:
    """An image's split is named by its label file, or else by its subset or its folder.

    Each file and each folder is a split too, on request.
    """
    by_role: dict[str | None, list[Piece]] = defaultdict(list)
    by_name: dict[str, list[Piece]] = defaultdict(list)
    for path, file_role in folder.file_roles(files).items():
        file_role = folder.role_of(path) if folder.images_for(path) else file_role  # named for its one image
        found = Annotations()
        roles: dict[str | None, list[ImageEntry]] = defaultdict(list)
        names: dict[str, list[ImageEntry]] = defaultdict(list)
        for entry, subset in _entries(folder, path, file_role, parse, found):
            roles[file_role or role(subset) or folder.role_of(entry.image or path)].append(entry)
            places = {folder.relative(parent(each)) for each in (path, entry.image or path)}
            parts = {part for place in places for part in place.split("/")}
            for key in {"all", subset, stem(path), name(path), folder.relative(path), *places, *parts} - {""}:
                names[key].append(entry)
        for own, entries in (roles or {file_role: []}).items():
            by_role[own].append((found, entries))
        for key, entries in (names or {name(path): []}).items():
            by_name[key].append((found, entries))
    rest = "all" if len(by_role) == 1 else "other"
    return [
        *(SplitSource(key or rest, key, partial(_joined, folder, pieces)) for key, pieces in by_role.items()),
        *(
            SplitSource(key, None, partial(_joined, folder, own), on_request=True)
            for key, own in sorted(by_name.items())
        ),
    ]


def _entries(
    folder: Folder, path: str, own_role: str | None, parse: Parse, found: Annotations
) -> list[tuple[ImageEntry, str]]:
    rows: list[Listed] = []
    with reporting(found.problems, path):
        rows = [row._replace(written=row.written.strip().replace("\\", "/")) for row in parse(path, found)]
    values = [value for row in rows if not row.normalised for label in row.labels for value in label.box]
    if fractions := bool(values) and max(values) <= 1.02 and any(value % 1 for value in values):
        action = "They were read as fractions of the image."
        found.problems.append(Problem(path, "has no box beyond the first pixel", action))
    images = find_images(folder, path, [row.written for row in rows], own_role, found.problems)
    entries = []
    for row in rows:
        source, image = f"{path}, image {row.written}", images[row.written]
        if isinstance(image, BadFile):
            found.problems.append(image.at(source))
            continue
        height, width = map(round, row.size)
        normalised, moved = fractions or row.normalised, moved_from(row.written, image)
        size = (height, width) if height > 0 and width > 0 and not normalised else None
        entries.append(
            (
                ImageEntry(stem(image or row.written), source, image, size, row.labels, normalised, moved),
                row.subset,
            )
        )
    return entries


def _joined(folder: Folder, pieces: Sequence[Piece]) -> Annotations:
    """An image that is listed twice with the same boxes, as by a tool's JSON and its CSV, counts once."""
    joined = Annotations(class_lists=declared_names(folder))
    versions: dict[str, list[ImageEntry]] = defaultdict(list)
    for found, entries in pieces:
        joined.problems += found.problems
        joined.class_lists += found.class_lists
        joined.categories, joined.ids = joined.categories | found.categories, joined.ids | found.ids
        for entry in entries:
            versions[entry.image or entry.source].append(entry)
    for own in versions.values():
        first, *others = sorted(own, key=lambda entry: len(entry.labels or ()))
        joined.entries.append(first)
        for other in others:
            if set(other.labels or ()) != set(first.labels or ()):
                action = "Move away the old labels, or name one file with data.train."
                joined.problems.append(
                    Problem(other.source, f"has other labels in {first.source}", action, True)
                )
    return joined
