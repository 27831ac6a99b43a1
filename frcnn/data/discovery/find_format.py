"""Finding the formats of a folder's labels, and whether the folder holds one dataset or several."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder, ancestors, common_folder, parent, suffix
from frcnn.data.formats.entries import ImageEntry, SplitSource
from frcnn.data.formats.table import EXCHANGE, FORMATS, LABEL_SUFFIXES, PACKED, kind_of
from frcnn.data.formats.yolo_yaml import dataset_yaml_files
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import Problem, counted
from frcnn.data.splits.selection import HOLDOUT, splits_named
from frcnn.utils.errors import UserError

Kinds = Mapping[str, str]  # for each label file, the name of its format, which may be one without a reader


class FoundSplits(NamedTuple):
    """The splits that one dataset has in one format."""

    origin: str  # the dataset's name, where there are several
    format: str
    sources: list[SplitSource]


def find_format(folder: Folder, config: DataSection) -> tuple[str, list[SplitSource]]:
    """Return the names of the folder's formats, joined by " + ", and all of its splits.

    Label files that will not be read are reported in `folder.notes`.
    """
    kinds = _kinds_of_files(folder)
    if len(folder.roots) == 1:
        folder.roots = _datasets_in_subfolders(folder, kinds, config) or folder.roots
    is_single = len(folder.roots) == 1
    found = list(_in_folder(folder, "", kinds, config) if is_single else _in_roots(folder, kinds, config))
    if not found:
        raise _nothing_found(folder, kinds, config)
    for kind, files in _by_kind(kinds).items():
        if kind not in FORMATS:
            action = "frcnn cannot read this format. To use these labels, export them as COCO, VOC or YOLO."
            folder.notes.append(Problem(files[0], f"looks like {kind}{_more(files)}", action))
    for path in folder.files(".zip"):
        folder.notes.append(
            Problem(path, "is a zip file", "It was not read. To use it, add it to data.root.")
        )
    formats = " + ".join(dict.fromkeys(each.format for each in found))
    if len(found) == 1:
        return formats, found[0].sources
    return formats, [source._replace(origin=each.origin) for each in found for source in each.sources]


def labelled_entries(sources: Sequence[SplitSource]) -> list[ImageEntry]:
    """Return the entries of all splits that have both an image and labels."""
    entries = (entry for source in sources if not source.on_request for entry in source.read().entries)
    return [entry for entry in entries if entry.image and entry.labels is not None]


def _kinds_of_files(folder: Folder) -> Kinds:
    """Return the format of each label file.

    The text formats differ only in their columns, so a damaged file of one can look like another. All text
    labels in a folder therefore get the format that most of them have, whose reader then reports the damage.
    """
    kinds = {path: kind for path in folder.files(*LABEL_SUFFIXES) if (kind := kind_of(path))}
    texts = [path for path in folder.files(".txt") if kinds.get(path) in FORMATS and folder.images_for(path)]
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for path in texts:
        votes[parent(path)][kinds[path]] += 1
    return kinds | {path: votes[parent(path)].most_common(1)[0][0] for path in texts}


def _datasets_in_subfolders(folder: Folder, kinds: Kinds, config: DataSection) -> dict[str, str]:
    """Return the subfolders that hold the labels, by name, if they are separate datasets.

    The subfolders count as separate datasets if each has images, and if they either have different formats or
    have YOLO YAML files of their own.
    """
    labels = {path: kind for path, kind in kinds.items() if kind in FORMATS and config.format in (None, kind)}
    formats = set(labels.values())
    yaml_files = dataset_yaml_files(folder) if formats == {"yolo"} else []
    if len(formats) < 2 and len(set(map(parent, yaml_files))) < 2:
        return {}
    top = common_folder([*labels, *yaml_files])
    names = sorted({path.removeprefix(f"{top}/").partition("/")[0] for path in labels})
    roots = {each: f"{top}/{each}" for each in names}
    with_images = {above for place in folder.image_folders for above in ancestors(f"{place}/")}
    return roots if with_images.issuperset(roots.values()) else {}


def _in_roots(folder: Folder, kinds: Kinds, config: DataSection) -> Iterator[FoundSplits]:
    """Yield the splits of each root. A root with labels but no images uses the images of the other roots."""
    paths: dict[str, list[str]] = {root: [] for root in folder.roots.values()}
    for path in folder.paths:
        if root := next(filter(paths.__contains__, ancestors(path)), None):
            paths[root].append(path)
    for origin, root in folder.roots.items():
        part = folder.part(root, paths[root])
        own = {path: kinds[path] for path in part.paths if path in kinds}
        with_images = part if part.images else folder.part(root, part.paths + folder.images)
        found = list(_in_folder(with_images, origin, own, config))
        if not found and (own or not part.images) and not config.format:
            raise _nothing_found(part, own, config)
        yield from found


def _in_folder(folder: Folder, origin: str, kinds: Kinds, config: DataSection) -> Iterator[FoundSplits]:
    """Yield the splits of one dataset, for each format that is to be read."""
    files = {kind: paths for kind, paths in _by_kind(kinds).items() if kind in FORMATS}

    def sources(formats: Sequence[str]) -> Iterator[tuple[str, list[SplitSource]]]:
        for each in formats:
            foreign = {path for path, kind in kinds.items() if kind != each}
            if own := FORMATS[each].find_sources(folder.without(foreign), config):
                yield each, own

    # Formats with files that hold labels come first, so that a stray data.yaml does not hide XML files.
    allowed = [each for each in FORMATS if config.format in (None, each)]
    found = dict(sources([each for each in allowed if each in files]))
    found = found or dict(sources([each for each in allowed if each not in files]))
    if len(found) > 1:
        found = {key: found[key] for key in _formats_to_read(folder, found, files, config)}
    for kind in files.keys() - found.keys() if found and not config.format else ():
        cause = f"holds {kind} labels{_more(files[kind])}, but the {' and '.join(found)} labels were read"
        action = "These labels are not used. To choose another format, set data.format."
        folder.notes.append(Problem(files[kind][0], cause, action))
    for kind, own in found.items():
        yield FoundSplits(origin if len(found) == 1 else f"{origin} {kind}".strip(), kind, own)


def _formats_to_read(
    folder: Folder, found: dict[str, list[SplitSource]], files: Mapping[str, list[str]], config: DataSection
) -> list[str]:
    """Return which of a folder's formats to read. Raise a `UserError` if two label the same images."""
    entries = {key: labelled_entries(own) for key, own in found.items()}
    images = {key: {entry.image for entry in own} for key, own in entries.items()}

    def is_replaced_by(key: str, main: str) -> bool:
        """Return whether the format `key` has only a few stray files, or was converted to `main`."""
        count = max(len(images[key]), len(files.get(key, ())))  # label files without an image count too
        are_strays = count <= max(1, len(images[main]) / 10) and count < len(images[main])
        converted = main in EXCHANGE and key not in EXCHANGE and 0 < len(images[key]) < 2 * len(images[main])
        is_covered = {entry.image for entry in entries[key] if entry.labels} <= images[main]
        return is_covered and (are_strays or converted)

    kept = [key for key in found if not any(is_replaced_by(key, main) for main in found)]
    overlap = any(images[first] & images[second] for first, second in combinations(kept, 2))
    if len(kept) == 1 or (kept and not overlap and all(images[key] for key in kept)):
        return kept
    asked = [*(config.train or ()), *(each for each in config.val or () if each != HOLDOUT)]
    fitting = [key for key, own in found.items() if all(splits_named(each, own, folder) for each in asked)]
    if len(fitting) == 1:  # only this format has the splits that data.train and data.val give
        return fitting
    seen = "".join(f"\n  {key}: {folder.relative(own[0])}{_more(own)}" for key, own in files.items())
    choices = " or ".join(f"data.format={key}" for key in fitting or found)
    raise UserError(f"{folder.root} holds labels in more than one format. Choose with {choices}.{seen}")


def _nothing_found(folder: Folder, kinds: Kinds, config: DataSection) -> UserError:
    """Return the error for a folder without readable labels. It says what the folder's files look like."""

    def looks_like(path: str) -> str:
        kind = kinds.get(path) or PACKED.get(suffix(path), "no labels that frcnn knows")
        if kind == "yolo":  # A text file counts as YOLO labels only together with its image.
            return "yolo labels, but no image has the same name"
        return f"{kind} labels" if kind in FORMATS else kind

    others = {path: looks_like(path) for path in sorted(folder.paths) if suffix(path) not in IMAGE_SUFFIXES}
    seen = "".join(
        f"\n  {', '.join(map(folder.relative, own[:3]))}{_more(own, 3)}: {kind}"
        for kind, own in _by_kind(others).items()
    )
    seen += "".join(f"\n  {note.file}: {note.cause}. {note.action}" for note in folder.notes)
    wanted = f"{config.format} " if config.format else ""
    return UserError(
        f"No {wanted}annotations were found under {folder.root} ({len(folder.images)} images)."
        f"{' Its other files look like this:' * bool(seen)}{seen}\n"
        f"Point data.root at images with their labels, exported as one of: {', '.join(FORMATS)}."
    )


def _by_kind(kinds: Kinds) -> dict[str, list[str]]:
    files = defaultdict(list)
    for path, kind in kinds.items():
        files[kind].append(path)
    return files


def _more(files: Sequence[str], shown: int = 1) -> str:
    return f" (and {counted(len(files) - shown, 'more file')})" if len(files) > shown else ""
