"""Finding the image that a label file belongs to, or that a name in a label file means."""

from collections import defaultdict
from collections.abc import Iterable

from frcnn.data.discovery.folder import Folder, fold, name, parent, stem, suffix
from frcnn.data.discovery.search import FileIndex, Search, parts_upward, shared_length
from frcnn.data.problems import BadFile, Problem

MATCHED_BY_NAME = "The images were matched by their file names."


class Pairing:
    """Pairs label files with images, for the formats that have one label file for each image."""

    def __init__(self, folder: Folder, label_files: Iterable[str]) -> None:
        self.folder = folder
        self._index = FileIndex(folder, folder.images)
        stems = defaultdict(set)
        for path in label_files:
            stems[parent(path)].add(folder.image_stem_for(path))
        self._searches = {
            place: Search(self._index, f"{place}/", own, folder.role_of(f"{place}/"))
            for place, own in stems.items()
        }

    def image_of(self, path: str, written: str = "") -> str | None:
        """Return the image of the label file `path`, or None. Raises `AmbiguousName` if several fit.

        `written` is the image's name inside the file. It counts only if the file's own name finds no image,
        because people rename files without changing their contents.
        """

        def has_labels(image: str) -> bool:
            return self.folder.has(f"{parent(image)}/{stem(image)}{suffix(path)}")

        def is_free(image: str) -> bool:
            return parent(image) == parent(path) or not has_labels(image)

        search, key = self._searches[parent(path)], self.folder.image_stem_for(path)
        is_same_name = fold(stem(written)) == key
        image = search.find(key, written if is_same_name else path, is_free)
        if not image and written and not is_same_name and not has_labels(f"{parent(path)}/{name(written)}"):
            key = self.folder.image_stem(stem(written))
            by_written_name = Search(self._index, f"{parent(path)}/", {key}, self.folder.role_of(path))
            image = by_written_name.find(
                key, written, lambda each: is_free(each) and search.accepts(parent(each))
            )
        if image and fold(stem(path)) not in (fold(stem(image)), fold(name(image))):
            cause = f"was paired with {name(image)}, as no image has the label file's name"
            self.folder.notes.append(Problem(path, cause, "Its labels are used for that image.", minor=True))
        return image


def find_images(
    index: FileIndex, path: str, names: Iterable[str], role: str | None, problems: list[Problem]
) -> dict[str, str | BadFile | None]:
    """Return the image for each of `names`, which are the image paths that the label file `path` gives.

    The value is None for a missing image, and an error for an ambiguous name. If the file's split `role` has
    a folder of its own, the folders of other splits are not searched. Guesses are added to `problems`.
    """
    keys: dict[str, dict[str, str]] = defaultdict(dict)  # by the written folder, and then the written path
    for written in names:
        keys[parent(written)][written] = index.folder.image_stem(stem(written))
    found: dict[str, str | BadFile | None] = {}
    for place, own in keys.items():
        search = Search(index, path, set(own.values()), role if role in index.roles else None, place)
        for written, key in own.items():
            try:
                found[written] = search.find(key, written)
            except BadFile as error:
                found[written] = error
            if found[written] and key != fold(stem(written)):
                cause = f"gives the name {name(written)}, which was found as {name(str(found[written]))}"
                problems.append(Problem(path, cause, MATCHED_BY_NAME, minor=True))
    _check_moved_folders(index.folder, path, found, problems)
    return found


def _check_moved_folders(
    folder: Folder, path: str, found: dict[str, str | BadFile | None], problems: list[Problem]
) -> None:
    """Report the written folders that were found under another name, and undo matches that must be wrong.

    If a file gives both `cam1/1.jpg` and `cam2/4.jpg`, and only `cam1` exists, then `cam1/4.jpg` is another
    picture than the missing `cam2/4.jpg`.
    """
    moves = defaultdict(list)  # by the written folder and the real folder
    for written, image in found.items():
        if isinstance(image, str):
            moves[parent(written), folder.relative(parent(image))].append(written)
    agreement = {move: shared_length(*map(parts_upward, move)) for move in moves}
    best: dict[str, int] = defaultdict(int)
    for (_, real), length in agreement.items():
        best[real] = max(best[real], length)
    for (written, real), length in agreement.items():
        if length < min(best[real], len(parts_upward(written))):
            found |= dict.fromkeys(moves[written, real])
        elif length == 0 and parts_upward(written):
            cause = f"says that its images are in '{written}', but they were found in '{real or '.'}'"
            problems.append(Problem(path, cause, MATCHED_BY_NAME, minor=True))


def moved_from(written: str, image: str | None) -> str:
    """Return the folder of the path `written`, or "" if `image` really is in that folder."""
    parts = parts_upward(parent(written))
    return "" if parts_upward(parent(image or ""))[: len(parts)] == parts else parent(written)
