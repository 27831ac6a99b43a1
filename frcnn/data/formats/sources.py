"""Finding a format's label files, and dividing them into splits by the names of files and folders."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from frcnn.data.discovery.files import peek
from frcnn.data.discovery.folder import Folder, name, parent, suffix
from frcnn.data.formats.entries import Annotations, SplitSource


def files_like(folder: Folder, pattern: re.Pattern[str], *endings: str) -> list[str]:
    """Return the files with one of the extensions that have `pattern` near their start."""
    return [path for path in folder.files(*endings) if pattern.search(peek(path))]


def split_file_roles(folder: Folder, files: Sequence[str]) -> dict[str, str | None]:
    """Return the role of each of `files`, which label many images each, and of any damaged split file.

    A damaged file no longer looks like its format, so its name has to show that it is a split. Passing it
    over would put another split in its place.
    """
    known, places, names = set(files), set(map(parent, files)), set(map(name, files))
    others = [
        path
        for path in folder.files(*set(map(suffix, files)))
        if path not in known and not folder.images_for(path)
    ]
    own_roles = folder.file_roles([*files, *others])
    present = {own_roles[path] for path in files} - {None}
    lacks_training = bool(present) and present.isdisjoint(("train", "trainval"))

    def is_damaged(path: str) -> bool:
        if not own_roles[path]:
            return False
        if not peek(path).strip():
            return own_roles[path] not in present or name(path) in names
        is_near = parent(path) in places or name(path) in names
        return is_near and lacks_training and own_roles[path] in ("train", "trainval")

    return {path: own_roles[path] for path in [*files, *filter(is_damaged, others)]}


def subfolder_names(folder: Folder, place: str) -> set[str]:
    """Return the names by which a user can select the files in the folder `place`.

    These are "all", and the name and the relative path of `place` and of each folder above it.
    """
    parts = folder.relative(place).split("/")
    return {"all", *parts, *("/".join(parts[: end + 1]) for end in range(len(parts)))} - {""}


def sources_by_folder(
    folder: Folder, files: Iterable[str], read: Callable[[Sequence[str]], Annotations]
) -> list[SplitSource]:
    """Return a split for each role, such as "train", that the folders of the files are named for.

    Each subfolder also becomes a split, which is used only if the user asks for it by name.
    """
    by_folder = defaultdict(list)
    for path in files:
        by_folder[parent(path)].append(path)
    by_role: dict[str | None, list[str]] = defaultdict(list)
    by_name: dict[str, list[str]] = defaultdict(list, all=[])
    for place, paths in by_folder.items():
        by_role[folder.role_of(paths[0])] += paths
        for key in subfolder_names(folder, place):
            by_name[key] += paths
    return sources_from(
        {key: partial(read, paths) for key, paths in by_role.items()},
        {key: partial(read, paths) for key, paths in by_name.items()},
    )


def sources_from(
    by_role: Mapping[str | None, Callable[[], Annotations]], by_name: Mapping[str, Callable[[], Annotations]]
) -> list[SplitSource]:
    """Return a default split for each reader in `by_role`, and an optional split for each in `by_name`."""
    without_role = "all" if len(by_role) == 1 else "other"
    return [
        *(SplitSource(key or without_role, key, read) for key, read in by_role.items()),
        *(SplitSource(key, None, by_name[key], on_request=True) for key in sorted(by_name)),
    ]


def first_that_applies(*ways: list[SplitSource]) -> list[SplitSource]:
    """Return the splits of all `ways`, where each way is one division of the same dataset into splits.

    The first way that has default splits is used by default. A split of another way is used only if the user
    asks for it by name.
    """
    deciding = next((way for way in ways if any(not source.on_request for source in way)), [])
    return deciding + [
        source._replace(on_request=True) for way in ways if way is not deciding for source in way
    ]
