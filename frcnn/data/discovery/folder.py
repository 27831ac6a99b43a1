"""The files under a dataset's root, found in one walk.

Paths here are strings with forward slashes, because `Path` objects are too slow for a large dataset.
"""

import os
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from frcnn.data.discovery.roles import roles
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import Problem
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import PRELABEL, written_by, written_by_frcnn

OUTPUT_FOLDERS = frozenset({"detect", "segment", "check", "anchors", "predict"})  # what tools write in runs/
# Label Studio puts a random hash before the name of an upload. Eight digits that form a date are no hash.
UPLOAD_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")
MAX_FILES = 5_000_000


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def name(path: str) -> str:
    return path.rpartition("/")[2]


def stem(path: str) -> str:
    return name(path).rpartition(".")[0] or name(path)


def suffix(path: str) -> str:
    return name(path)[len(stem(path)) :].lower()


def fold(text: str) -> str:
    """Return a name in the form used to compare names. Windows ignores case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", text).casefold()


def is_within(path: str, place: str) -> bool:
    return f"{path}/".startswith(f"{place}/")


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders that hold `path`, from the innermost outward."""
    while "/" in path:
        path = parent(path)
        yield path


def common_folder(paths: Iterable[str]) -> str:
    """Return the innermost folder that holds all of `paths`."""
    return "/".join(os.path.commonprefix([parent(path).split("/") for path in paths]))  # noqa: RUF071


class Folder:
    """The files of a dataset, with lookups by extension and by name."""

    def __init__(self, root: str, paths: Iterable[str]) -> None:
        self.root, self.paths = root, list(paths)
        self.roots = {name(root): root}  # the folder of each dataset, by the name that data.train uses
        self.hidden: set[str] = set()  # label files that exist but must not be read
        self.prelabelled: set[str] = set()  # images whose only labels are hidden predictions
        self.mask_files: set[str] = set()  # pictures that are read as labels
        self.reads_shapes = True  # if False, a reader may skip the polygons and masks that are slow to read
        self.notes: list[Problem] = []  # problems that belong to no single split
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            self._by_suffix[suffix(path)].append(path)
        self.images = self.files(*IMAGE_SUFFIXES)
        self.image_folders = set(map(parent, self.images))
        self._images_by_stem = by_stem(self.images)
        self._roles = _folder_roles(self.root, set(map(parent, self.paths)))

    def part(self, root: str, paths: Iterable[str], hidden: Set[str] = frozenset()) -> "Folder":
        """Return a folder at `root` with the `paths` that are not `hidden`. Both folders share `notes`."""
        part = Folder(root, (path for path in paths if path not in hidden))
        part.hidden = self.hidden | hidden if hidden else self.hidden
        part.prelabelled, part.notes = self.prelabelled, self.notes
        part.mask_files, part.reads_shapes = self.mask_files, self.reads_shapes
        return part

    def without(self, hidden: Set[str]) -> "Folder":
        """Return this folder with the given files hidden."""
        return self.part(self.root, self.paths, hidden) if hidden else self

    def has(self, path: str) -> bool:
        """Return whether a file exists and is not hidden. It may lie outside the root."""
        return path not in self.hidden and Path(path).is_file()

    def files(self, *suffixes: str) -> list[str]:
        """Return the sorted files that have one of the extensions, which are given in lower case."""
        return sorted(path for ending in suffixes for path in self._by_suffix.get(ending, ()))

    def relative(self, path: str) -> str:
        return "" if path == self.root else path.removeprefix(f"{self.root}/")

    def role_of(self, path: str) -> str | None:
        """Return the split, such as "train", that the folders above `path` are named for, or None."""
        return self._roles.get(parent(path))

    def file_roles(self, paths: Sequence[str]) -> dict[str, str | None]:
        """Return the split that each file is named for, or else the split that its folder is named for."""
        named = roles(map(stem, paths))
        return {path: named[stem(path)] or self.role_of(path) for path in paths}

    def image_stem(self, written: str, is_upload: bool = False) -> str:
        """Return the stem of the image that a label calls `written`, in the form that `fold` gives.

        If no image has that stem, `written` is tried without URL escapes, and then as the name of a file that
        was uploaded to Label Studio. A name counts as an upload if it has Label Studio's prefix, or if
        `is_upload` is set.
        """
        if (key := fold(written)) in self._images_by_stem:
            return key
        decoded = fold(unquote(written))
        original = UPLOAD_PREFIX.sub("", decoded)
        forms = [decoded, original]
        if (is_upload or original != decoded) and len(self._stems_by_upload_name.get(original, ())) == 1:
            forms += self._stems_by_upload_name[original]
        return next((form for form in forms if form in self._images_by_stem), key)

    def image_stem_for(self, label_file: str) -> str:
        """Return the image's stem for a label file such as `a.txt` or `a.jpg.txt`, as `fold` gives it."""
        key = self.image_stem(own := stem(label_file))
        if key not in self._images_by_stem and suffix(own) in IMAGE_SUFFIXES:
            return self.image_stem(stem(own))
        return key

    def images_named(self, image_stem: str) -> Sequence[str]:
        """Return the images, in any folder, that the stem `image_stem` may mean."""
        return self._images_by_stem.get(self.image_stem(image_stem), ())

    def images_for(self, label_file: str) -> Sequence[str]:
        """Return the images, in any folder, that are named like a label file."""
        return self._images_by_stem.get(self.image_stem_for(label_file), ())

    def images_under(self, place: str) -> list[str]:
        """Return the images in and below the folder `place`, which may lie outside the root."""
        # "0" is the character that follows "/".
        found = self.images[bisect_left(self.images, f"{place}/") : bisect_left(self.images, f"{place}0")]
        return found or sorted(path for path in walk(place) if suffix(path) in IMAGE_SUFFIXES)

    @cached_property
    def _stems_by_upload_name(self) -> dict[str, list[str]]:
        """The images' stems by their names in Label Studio, which replaces spaces and removes punctuation."""
        stems = defaultdict(list)
        for key in self._images_by_stem:
            stems[re.sub(r"[^-\w.]", "", key.replace(" ", "_"))].append(key)
        return stems


def by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by their folded stems."""
    index = defaultdict(list)
    for path in paths:
        index[fold(stem(path))].append(path)
    return dict(index)


def _folder_roles(root: str, places: Iterable[str]) -> dict[str, str | None]:
    """Return the split that each folder belongs to.

    The innermost name of a split counts. The exception is a class: `val/train` beside `val/bus` is in "val".
    """
    children = defaultdict(set)
    for place in places:
        while place != root and is_within(place, root):
            children[parent(place)].add(name(place))
            place = parent(place)
    found: dict[str, str | None] = {root: None}
    for place in sorted(children, key=len):
        named = roles(children[place])
        divides = len(set(named.values()) - {None}) > 1
        for child, role in named.items():
            is_class = role == "train" and found[place] in ("val", "test") and not divides
            found[f"{place}/{child}"] = found[place] if is_class else role or found[place]
    return found


def walk(root: str, predicted: dict[str, bool] | None = None) -> Iterator[str]:
    """Yield the files under `root`, following links. Skip hidden files, run folders and frcnn's own output.

    If `predicted` is given, pre-label files are yielded too. Each is added to it, with whether it is
    unchanged.
    """
    count = 0
    ours: set[str] = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_refuse):
        here = Path(folder)
        is_loop = here.is_symlink() and any(here.samefile(above) for above in here.parents)
        is_our_run = {"train.log", "config.yaml"} <= set(files)
        is_others_runs = here.name == "runs" and not OUTPUT_FOLDERS.isdisjoint(subfolders)
        if is_loop or (folder != root and (is_our_run or is_others_runs)):
            subfolders.clear()
            continue
        subfolders[:] = [sub for sub in subfolders if not sub.startswith((".", "__MACOSX", "lost+found"))]
        count += len(files)
        if count > MAX_FILES:
            raise UserError(
                f"{root} holds more than {MAX_FILES:,} files. Point data.root at the dataset itself."
            )
        prefix = here.as_posix()
        ours.update(f"{prefix}/{file}" for file in written_by_frcnn(here))
        if predicted is not None:
            own = {f"{prefix}/{file}": same for file, same in written_by(PRELABEL, here).items()}
            predicted |= own
            ours -= own.keys()
        paths = (f"{prefix}/{file}" for file in files if not file.startswith("."))
        yield from (path for path in paths if path not in ours)


def _refuse(error: OSError) -> None:
    raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Restore its permissions.")
