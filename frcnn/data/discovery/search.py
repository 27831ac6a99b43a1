"""Choosing among files that have the same name in different folders, such as `case1/0001.jpg`.

A search starts from an origin, which is a label file or a folder of label files, and has two steps.

1. It finds the origin's home folders. These hold files with the wanted names, and their paths share the most
   telling words with the origin's path. So `case1/labels` goes with `case1/images`, and `day.json` with
   `day`.
2. Within the home folders, `nearest` picks one file for each name, or asks the user.

Both steps use an index, so that the time does not grow with the number of folders that reuse a name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import takewhile

from frcnn.data.discovery.folder import Folder, by_stem, fold, name, parent, stem, suffix
from frcnn.data.discovery.roles import GENERIC, ROLES
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import BadFile

MASK_FOLDER = re.compile(
    r"(masks?|trimaps|segmentations?(aug)?|segmentation(class|object)\w*|panoptic_\w+)", re.IGNORECASE
)
RENAME_ONE = "Rename one of the two files, or move it out of the dataset."
USUAL_IMAGE_FOLDER = re.compile(r"image|img")
USUAL_LABEL_FOLDER = re.compile(r"\b(annotations|labels)(/|$)")


class AmbiguousName(BadFile):
    """A name that fits several files equally well."""

    def __init__(self, folder: Folder, candidates: Sequence[str]) -> None:
        first, second = map(folder.relative, candidates[:2])
        super().__init__(
            f"could belong with {first} or {second}",
            RENAME_ONE,
        )
        self.candidates = candidates


class FileIndex:
    """Files of a dataset, indexed by their names and by the paths of their folders."""

    def __init__(self, folder: Folder, files: Iterable[str]) -> None:
        self.folder = folder
        self.by_stem = by_stem(files)
        self.by_folder: dict[str, dict[str, list[str]]] = defaultdict(dict)  # then by stem
        for key, paths in self.by_stem.items():
            for path in paths:
                self.by_folder[parent(path)].setdefault(key, []).append(path)
        self.folders_by_word: dict[str, set[str]] = defaultdict(set)
        self._folders_by_ending: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for place in self.by_folder:
            for word in _telling_words(folder.relative(place)):
                self.folders_by_word[word].add(place)
            parts = parts_upward(place)
            for length in range(1, len(parts) + 1):
                self._folders_by_ending[parts[:length]].add(place)
        self.roles = {folder.role_of(f"{place}/") for place in self.by_folder}

    def folders_ending_like(self, written: str) -> set[str] | None:
        """Return the folders whose paths end in the longest tail of `written`, or None if none does."""
        parts = parts_upward(written)
        endings = (self._folders_by_ending.get(parts[:length]) for length in range(len(parts), 0, -1))
        return next(filter(None, endings), None)


class Search:
    """A search for the files that one origin refers to.

    Args:
        index: The files to search.
        origin: A label file, or a folder of label files with a slash at its end.
        stems: All the names that the origin refers to, without extensions and as `fold` gives them.
        role: The origin's split. The folders of other splits are not searched.
        written_folder: The folder that the origin gives for the files. If such a folder exists, only it is
            searched, whatever its split.
    """

    def __init__(
        self, index: FileIndex, origin: str, stems: Set[str], role: str | None, written_folder: str = ""
    ) -> None:
        self._index, self._origin, self._stems, self._role = index, origin, stems, role
        self._within = index.folders_ending_like(written_folder)
        self._accepted: dict[str, bool] = {}
        self._homes = self._find_homes(f"{index.folder.relative(origin)}/{written_folder}")

    def find(self, key: str, written: str, is_free: Callable[[str], bool] = bool) -> str | None:
        """Return the file with the stem `key` that the origin means by `written`, or None.

        Files for which `is_free` is false are passed over. Raises `AmbiguousName` if several files fit.
        """
        named = self._index.by_stem.get(key, ())
        candidates = named if len(named) == 1 and self.accepts(parent(named[0])) else self._at_home(key)
        return nearest(self._index.folder, self._origin, list(filter(is_free, candidates)), written)

    def accepts(self, place: str) -> bool:
        """Return whether files may be taken from the folder `place`.

        A home folder is always accepted. Another folder is accepted only if none of the wanted names is both
        in it and in a home folder. A repeated name shows that the folder holds other pictures, which must not
        replace a file that the home folders lack.
        """
        if place not in self._accepted:
            wanted = self._index.by_folder[place].keys() & self._stems
            self._accepted[place] = place in self._homes or (
                self._may_search(place) and not any(map(self._at_home, wanted))
            )
        return self._accepted[place]

    def _at_home(self, key: str) -> list[str]:
        """Return the files in the home folders that have the stem `key`."""
        named = self._index.by_stem.get(key, ())
        if len(named) <= len(self._homes):
            return [path for path in named if parent(path) in self._homes]
        return sorted(path for home in self._homes for path in self._index.by_folder[home].get(key, ()))

    def _may_search(self, place: str) -> bool:
        if self._within is not None:
            return place in self._within
        return self._role is None or self._index.folder.role_of(f"{place}/") in (self._role, None)

    def _find_homes(self, description: str) -> set[str]:
        """Return the home folders. Each word of `description`, rarest first, narrows the choice."""
        index = self._index
        wants_masks = holds_masks(description)

        def suitable(places: Iterable[str]) -> set[str]:
            return {
                place
                for place in places
                if self._may_search(place)
                and not index.by_folder.get(place, {}).keys().isdisjoint(self._stems)
                and (wants_masks or not holds_masks(index.folder.relative(place)))
            }

        words = sorted(_telling_words(description) & index.folders_by_word.keys())
        by_word = sorted((index.folders_by_word[word] for word in words), key=len)
        namesakes = [index.by_stem.get(key, ()) for key in self._stems]
        # Start from a short list of folders if there is one, and otherwise from every file of a wanted name.
        count = sum(map(len, namesakes))
        if self._within is not None and len(self._within) == 1:
            return suitable(self._within)
        homes = next(filter(None, (suitable(places) for places in by_word if len(places) < count)), None)
        homes = homes or suitable({parent(path) for paths in namesakes for path in paths})
        for places in by_word:
            homes = homes & places or homes
        return homes | suitable([parent(self._origin)])


def nearest(folder: Folder, origin: str, candidates: Sequence[str], written: str = "") -> str | None:
    """Return the one of `candidates`, files with the same stem, that is nearest to `origin` in the tree.

    Of equally near files, an original wins over a pre-label's copy, then the exact name `written`, and then a
    folder with a usual name such as `images`. Raises `AmbiguousName` if that leaves several files.
    """
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    own = parts_upward(parent(origin))

    def rank(path: str) -> tuple[int, ...]:
        parts, place = parts_upward(parent(path)), fold(folder.relative(parent(path)))
        usual = USUAL_IMAGE_FOLDER if suffix(path) in IMAGE_SUFFIXES else USUAL_LABEL_FOLDER
        return (
            shared_length(parts, own) + shared_length(parts[::-1], own[::-1]),
            path not in folder.prelabelled,
            (name(path) in (name(written), stem(written))) + (stem(path) == stem(written)),
            bool(usual.search(name(place))) + bool(usual.search(place)),
        )

    ranks = list(map(rank, candidates))
    top = max(ranks)
    best = [path for path, own_rank in zip(candidates, ranks, strict=True) if own_rank == top]
    if len(best) > 1:
        raise AmbiguousName(folder, best)
    return best[0]


def holds_masks(place: str) -> bool:
    """Return whether a folder has a usual name for segmentation masks, which are named like their images."""
    return any(map(MASK_FOLDER.fullmatch, place.split("/")))


def parts_upward(path: str) -> tuple[str, ...]:
    """Return the names in a path from last to first, as `fold` gives them."""
    return tuple(part for part in fold(path).split("/")[::-1] if part not in ("", ".", ".."))


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading items that two sequences have in common."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _telling_words(path: str) -> set[str]:
    """Return the words of a path, except for those that only say what kind of file it holds."""
    words = re.findall(r"[^\W_]+", fold(path))
    return {ROLES.get(word, word) for word in words if not GENERIC.fullmatch(word)}
