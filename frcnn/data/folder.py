"""The files under a dataset's root, and which of them belong together.

Paths here are strings with forward slashes, as a large dataset has too many for `Path` objects.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from frcnn.data.images import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile
from frcnn.errors import UserError

OUTPUT_FOLDERS = frozenset({"detect", "segment", "check", "anchors", "predict"})  # in a runs/ folder
MAX_FILES = 5_000_000
ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
MASK_FOLDER = re.compile(r"segmentation|mask|panoptic", re.IGNORECASE)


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


def role(relative_path: str) -> str | None:
    """What a path says of its use: `images/val2017` is "val". The last such word counts."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", re.sub(r"(?i)train[_-]?val(?!\w)", "trainval", relative_path))
    return next((ROLES[word.lower()] for word in reversed(words) if word.lower() in ROLES), None)


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute().as_posix()
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for path in walk(self.root):
            self._by_suffix[suffix(path)].append(path)
        self.images = self.files(*IMAGE_SUFFIXES)
        self._images_by_stem = by_stem(self.images)
        self._image_folders = {f"/{fold(name(place))}" for place in set(map(parent, self.images))}
        self._roles: dict[str, str | None] = {}

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for ending in suffixes for path in self._by_suffix.get(ending, ()))

    def relative(self, path: str) -> str:
        return "" if path == self.root else path.removeprefix(f"{self.root}/")

    def role_of(self, path: str) -> str | None:
        """The role of the folder that holds `path`."""
        place = parent(path)
        if place not in self._roles:
            self._roles[place] = role(self.relative(place))
        return self._roles[place]

    def images_named(self, image_stem: str) -> Sequence[str]:
        return self._images_by_stem.get(fold(image_stem), ())

    def image_written(self, path: str, written: str, only_role: str | None = None) -> str | None:
        """The image that the file `path` calls `written`, wherever under the root it is now.

        With `only_role`, a file of that name in another split's folder is another picture.
        """
        candidates = self.images_named(stem(written)) or self.images_named(stem(unquote(written)))
        place = f"/{fold(name(parent(written)))}"
        if place in self._image_folders:  # the written folder exists, so the image is there or is missing
            candidates = [other for other in candidates if fold(parent(other)).endswith(place)]
        elif only_role:
            candidates = [other for other in candidates if self.role_of(other) in (only_role, None)]
        return self.closest(path, candidates, written)

    def partner(self, path: str, candidates: Sequence[str], written: str = "") -> str | None:
        """Of `candidates` with the same stem, the one that belongs with `path`.

        `written` is what the annotation calls its image. Another split's file is never the partner.
        """
        own = self.role_of(path)
        possible = [other for other in candidates if own is None or self.role_of(other) in (own, None)]
        return self.closest(path, possible, written)

    def closest(self, path: str, candidates: Sequence[str], written: str) -> str | None:
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        words = set(re.split(r"[/_.-]", fold(self.relative(path))))
        written_parts = fold(written.replace("\\", "/")).split("/")[::-1]

        def closeness(other: str) -> tuple[int, ...]:
            folder = self.relative(parent(other))
            pairs = zip(fold(other).split("/")[::-1], written_parts, strict=False)
            agreeing = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            return (
                not MASK_FOLDER.search(name(folder)),
                agreeing if agreeing > 1 else 0,
                parent(other) == parent(path),
                len(words & set(re.split(r"[/_.-]", fold(folder)))),
                agreeing,
                stem(other) in (stem(path), stem(written)),
                "image" in fold(name(folder)) or "img" in fold(name(folder)),
            )

        first, second = sorted(candidates, key=closeness, reverse=True)[:2]
        if closeness(first) == closeness(second):
            raise BadFile(
                f"could belong with {self.relative(first)} or {self.relative(second)}",
                "Remove or rename one of the two.",
            )
        return first


def by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for path in paths:
        index[fold(stem(path))].append(path)
    return dict(index)


def walk(root: str) -> Iterator[str]:
    """Every file under `root`, through links, but for hidden files, archive litter and run folders."""
    count = 0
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
        yield from (f"{prefix}/{file}" for file in files if not file.startswith("."))


def _refuse(error: OSError) -> None:
    raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Restore its permissions.")
