"""Which image a label file, or a name written in one, belongs with."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from urllib.parse import unquote

from frcnn.data.discovery.folder import Folder, fold, name, parent, stem, suffix
from frcnn.data.problems import BadFile, Problem

MASK_FOLDER = re.compile(r"(masks?|trimaps|segmentation(s|class|object)?(aug)?|panoptic_\w+)", re.IGNORECASE)


def holds_masks(place: str) -> bool:
    """Whether a folder has one of the usual names for segmentation masks, which are named as their images."""
    return any(map(MASK_FOLDER.fullmatch, place.split("/")))


class Pairing:
    """Pairs files that each label one image with those images."""

    def __init__(self, folder: Folder, label_files: Iterable[str]) -> None:
        self.folder = folder
        # For each folder of labels, the folders that have images of the same names.
        self._matches: dict[str, set[str]] = defaultdict(set)
        for path in label_files:
            self._matches[parent(path)].update(map(parent, folder.images_for(path)))
        self._homes: dict[str, set[str]] = {}

    def image_of(self, path: str, written: str = "") -> str | None:
        """Files get renamed and the name `written` in them does not, so it counts only as a last resort."""
        image = self._among(path, self.folder.images_for(path), written or stem(path))
        if image is None and written and not self._has_labels(f"{parent(path)}/{name(written)}", path):
            image = self._among(path, self.folder.images_named(stem(written)), written)
        return image

    def _among(self, path: str, images: Sequence[str], written: str) -> str | None:
        place, own = parent(path), self.folder.role_of(path)
        if place not in self._homes:
            self._homes[place] = self._image_homes(place)
        possible = [
            image
            for image in images
            if (own is None or self.folder.role_of(image) in (own, None))
            and (parent(image) in self._homes[place] or parent(image) not in self._matches[place])
            and (parent(image) == place or not self._has_labels(image, path))
        ]
        return closest(self.folder, path, possible, written)

    def _image_homes(self, place: str) -> set[str]:
        """Where a folder mirrors the labels' own, a missing image is not replaced by a namesake elsewhere."""
        matches = self._matches[place] - {place}
        matches = {other for other in matches if fold(name(other)) == fold(name(place))} or matches
        nearest: dict[str, int] = defaultdict(int)  # `a/labels` goes with `a/images`, and not with `b/images`
        shared = {other: _agreeing(other.split("/"), place.split("/")) for other in matches}
        for other in matches:
            nearest[name(other)] = max(nearest[name(other)], shared[other])
        return {place} | {other for other in matches if shared[other] == nearest[name(other)]}

    def _has_labels(self, image: str, path: str) -> bool:
        """Whether a label file of the same kind as `path` lies beside `image`."""
        return self.folder.has(f"{parent(image)}/{stem(image)}{suffix(path)}")


def find_images(
    folder: Folder, path: str, names: Iterable[str], role: str | None, problems: list[Problem]
) -> dict[str, str | BadFile | None]:
    """The images that the file `path` calls `names`, wherever under the root they are now.

    Where the split `role` has a folder of its own, a file in another split's folder is another picture.
    """
    endings = {fold(name(place)) for place in folder.image_folders}
    has_own_folder = role is not None and any(folder.role_of(f"{p}/") == role for p in folder.image_folders)
    found: dict[str, str | BadFile | None] = {}
    moves: dict[tuple[str, str], list[str]] = defaultdict(list)  # by the written and the real folder
    for written in names:
        candidates = folder.images_named(stem(written)) or folder.images_named(stem(unquote(written)))
        if (ending := fold(name(parent(written)))) in endings:  # so the image is there, or is missing
            candidates = [other for other in candidates if fold(name(parent(other))) == ending]
        elif has_own_folder:
            candidates = [other for other in candidates if folder.role_of(other) in (role, None)]
        try:
            found[written] = image = closest(folder, path, candidates, written)
            if image:
                moves[parent(written), folder.relative(parent(image))].append(written)
        except BadFile as error:
            found[written] = error

    # A folder that the file calls by its own name is not also the one that it calls by another.
    agreement = {move: _agreeing(*(_parts_upward(place) for place in move)) for move in moves}
    best: dict[str, int] = defaultdict(int)
    for (_, real), count in agreement.items():
        best[real] = max(best[real], count)
    for (written, real), count in agreement.items():
        if count < min(best[real], len(_parts_upward(written))):
            found |= dict.fromkeys(moves[written, real])
        elif count == 0 and _parts_upward(written):
            cause = f"names images in '{written}', which were found in '{real or '.'}'"
            problems.append(Problem(path, cause, "They were matched by their file names."))
    return found


def moved_from(written: str, image: str | None) -> str:
    """The written folder, unless the image is in it."""
    parts = _parts_upward(parent(written))
    return "" if _parts_upward(parent(image or ""))[: len(parts)] == parts else parent(written)


def closest(folder: Folder, path: str, candidates: Sequence[str], written: str) -> str | None:
    """Of files with one stem, the one that the file `path` means by `written`."""
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    words = set(re.split(r"[/_.-]", fold(folder.relative(path))))

    def closeness(other: str) -> tuple[int, ...]:
        place = fold(folder.relative(parent(other)))
        agreeing = _agreeing(_parts_upward(other), _parts_upward(written))
        return (
            agreeing if agreeing > 1 else 0,
            parent(other) == parent(path),
            other not in folder.prelabelled,
            _agreeing(_parts_upward(place), _parts_upward(folder.relative(parent(path)))),
            not holds_masks(place),
            len(words & set(re.split(r"[/_.-]", place))),
            agreeing,
            stem(other) in (stem(path), stem(written)),
            "image" in name(place) or "img" in name(place),
            "image" in place or "img" in place,
        )

    first, second = sorted(candidates, key=closeness, reverse=True)[:2]
    if closeness(first) == closeness(second):
        raise BadFile(
            f"could belong with {folder.relative(first)} or {folder.relative(second)}",
            "Remove or rename one of the two.",
        )
    return first


def _parts_upward(path: str) -> list[str]:
    return [part for part in fold(path).split("/")[::-1] if part not in ("", ".", "..")]


def _agreeing(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
