"""The files under a dataset's root, found in one walk.

Paths here are strings with forward slashes, as a large dataset has too many for `Path` objects.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path

from frcnn.data.discovery.roles import roles
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import Problem
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import PRELABEL, written_by, written_by_frcnn

OUTPUT_FOLDERS = frozenset({"detect", "segment", "check", "anchors", "predict"})  # in a runs/ folder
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
    """The form in which names are compared: Windows ignores case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", text).casefold()


def is_within(path: str, place: str) -> bool:
    return f"{path}/".startswith(f"{place}/")


class Folder:
    def __init__(self, root: str, paths: Iterable[str]) -> None:
        self.root, self.paths = root, list(paths)
        self.roots = {
            name(root): root
        }  # those that the user named, by the names that their splits start with
        self.hidden: set[str] = set()  # label files that are there and must not be read
        self.prelabelled: set[str] = set()  # images whose predicted labels are hidden
        self.notes: list[Problem] = []
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            self._by_suffix[suffix(path)].append(path)
        self.images = self.files(*IMAGE_SUFFIXES)
        self.image_folders = set(map(parent, self.images))
        self._images_by_stem = by_stem(self.images)
        self._roles = _folder_roles(self.root, set(map(parent, self.paths)))

    def part(self, root: str, extra: Iterable[str] = (), without: Set[str] = frozenset()) -> "Folder":
        """The files under `root`, with `extra` ones from elsewhere."""
        own = (path for path in self.paths if path.startswith(f"{root}/") or root == self.root)
        part = Folder(root, [*(path for path in own if path not in without), *extra])
        part.hidden, part.prelabelled = self.hidden | without, self.prelabelled
        return part

    def has(self, path: str) -> bool:
        """Also for a file outside the root."""
        return path not in self.hidden and Path(path).is_file()

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for ending in suffixes for path in self._by_suffix.get(ending, ()))

    def relative(self, path: str) -> str:
        return "" if path == self.root else path.removeprefix(f"{self.root}/")

    def role_of(self, path: str) -> str | None:
        """The role of the folder that holds `path`."""
        return self._roles.get(parent(path))

    def file_roles(self, paths: Sequence[str]) -> dict[str, str | None]:
        """For files that each hold a split: the role in the file's name, or else its folder's."""
        named = roles(map(stem, paths))
        return {path: named[stem(path)] or self.role_of(path) for path in paths}

    def images_named(self, image_stem: str) -> Sequence[str]:
        return self._images_by_stem.get(fold(image_stem), ())

    def images_for(self, label_file: str) -> Sequence[str]:
        """The images that `a.txt` or `a.jpg.txt` may label."""
        own = stem(label_file)
        return self.images_named(own) or (
            self.images_named(stem(own)) if suffix(own) in IMAGE_SUFFIXES else ()
        )

    def images_under(self, place: str) -> list[str]:
        """Also for a folder that the walk did not reach, as a dataset may name one outside its root."""
        found = [image for image in self.images if image.startswith(f"{place}/")]
        return found or sorted(path for path in walk(place) if suffix(path) in IMAGE_SUFFIXES)


def by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for path in paths:
        index[fold(stem(path))].append(path)
    return dict(index)


def _folder_roles(root: str, places: Iterable[str]) -> dict[str, str | None]:
    """The innermost name counts, but `val/train` beside `val/bus` holds pictures of trains."""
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
    """Every file under `root`, through links, but for hidden files, archive litter and frcnn's own output.

    With `predicted`, pre-labels are given too, and noted there with whether each is unchanged.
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
            raise UserError(f"{root} holds over {MAX_FILES:,} files. Point data.root at the dataset itself.")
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
