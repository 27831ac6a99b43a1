"""Which formats a folder's labels are in, and whether it is one dataset or several."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from frcnn.config.data import DataSection
from frcnn.data.discovery.folder import Folder, is_within, name, parent, suffix
from frcnn.data.formats.entries import ImageEntry, SplitSource
from frcnn.data.formats.table import EXCHANGE, FORMATS, LABEL_SUFFIXES, PACKED, kind_of
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.data.problems import Problem
from frcnn.data.splits.selection import splits_named
from frcnn.utils.errors import UserError

Kinds = Mapping[str, str]  # by label file, the name of its format or what else it looks like


class Found(NamedTuple):
    origin: str
    format: str
    sources: list[SplitSource]


def find_format(folder: Folder, config: DataSection) -> tuple[str, list[SplitSource]]:
    """The formats' names, joined by ` + `, and all splits. What is not read is added to `folder.notes`."""
    kinds = {path: kind for path in folder.files(*LABEL_SUFFIXES) if (kind := kind_of(path))}
    roots = folder.roots if len(folder.roots) > 1 else _subfolders(folder, kinds, config)
    found = list(
        _in_roots(folder, roots, kinds, config)
        if roots
        else _in_folder(folder, "", kinds, config, folder.notes)
    )
    if not found:
        raise _nothing_found(folder, kinds, config)
    for kind, files in _by_kind(kinds).items():
        if kind not in FORMATS:
            folder.notes.append(
                Problem(files[0], f"looks like {kind}{_more(files)}", "There is no reader for it.")
            )
    for path in folder.files(".zip"):
        folder.notes.append(Problem(path, "is a zip", "Not read. To use one, list it in data.root."))
    formats = " + ".join(dict.fromkeys(each.format for each in found))
    if len(found) == 1:
        return formats, found[0].sources
    return formats, [source._replace(origin=each.origin) for each in found for source in each.sources]


def labelled_entries(sources: Sequence[SplitSource]) -> list[ImageEntry]:
    """Of all splits, those that have both labels and an image."""
    entries = (entry for source in sources if not source.on_request for entry in source.read().entries)
    return [entry for entry in entries if entry.image and entry.labels is not None]


def _subfolders(folder: Folder, kinds: Kinds, config: DataSection) -> dict[str, str]:
    """Those that are datasets of their own, if their formats differ and they hold all the labels."""
    labels = {path: kind for path, kind in kinds.items() if kind in FORMATS and config.format in (None, kind)}
    if len(set(labels.values())) < 2:
        return {}
    top = min(map(parent, labels), key=len)
    while not all(path.startswith(f"{top}/") for path in labels):
        top = parent(top)
    names = sorted({path.removeprefix(f"{top}/").partition("/")[0] for path in labels})
    roots = {each: f"{top}/{each}" for each in names}
    is_whole = all(any(is_within(place, root) for place in folder.image_folders) for root in roots.values())
    return roots if is_whole else {}


def _in_roots(folder: Folder, roots: Mapping[str, str], kinds: Kinds, config: DataSection) -> Iterator[Found]:
    """Labels that were exported without their images find them in the other roots."""
    seen: dict[tuple[str, int], str] = {}
    for origin, root in roots.items():
        inner = tuple(f"{other}/" for other in roots.values() if other != root and is_within(other, root))
        part = folder.part(root, without={path for path in folder.paths if path.startswith(inner)})
        own = {path: kinds[path] for path in part.paths if path in kinds}
        files = {
            (name(image), Path(image).stat().st_size) for image in part.images if own and Path(image).exists()
        }
        for other, count in Counter(seen[file] for file in files if file in seen).items():
            cause = f"{count} of its images are also in {other}"
            folder.notes.append(Problem(root, cause, "Each copy is used, with its own labels."))
        seen |= dict.fromkeys(files, root)
        found = list(
            _in_folder(
                part if part.images else part.part(root, folder.images), origin, own, config, folder.notes
            )
        )
        if not found and (own or not part.images) and not config.format:
            raise _nothing_found(part, own, config)
        yield from found


def _in_folder(
    folder: Folder, origin: str, kinds: Kinds, config: DataSection, notes: list[Problem]
) -> Iterator[Found]:
    files = {kind: paths for kind, paths in _by_kind(kinds).items() if kind in FORMATS}

    def sources(formats: Sequence[str]) -> Iterator[tuple[str, list[SplitSource]]]:
        for each in formats:
            foreign = {path for path, kind in kinds.items() if kind != each}
            if own := FORMATS[each].find_sources(
                folder.part(folder.root, without=foreign) if foreign else folder, config
            ):
                yield each, own

    # A stray file, such as a data.yaml beside XML files, is no rival to files that hold labels.
    allowed = [each for each in FORMATS if config.format in (None, each)]
    found = dict(sources([each for each in allowed if each in files]))
    found = found or dict(sources([each for each in allowed if each not in files]))
    if len(found) > 1:
        found = _without_rivals(folder, found, files, config)
    for kind in files.keys() - found.keys() if found and not config.format else ():
        cause = f"holds {kind} labels{_more(files[kind])}, and {' and '.join(found)} labels were read"
        notes.append(Problem(files[kind][0], cause, "Not used. data.format chooses a format."))
    for kind, own in found.items():
        yield Found(origin if len(found) == 1 else f"{origin} {kind}".strip(), kind, own)


def _without_rivals(
    folder: Folder, found: dict[str, list[SplitSource]], files: Mapping[str, list[str]], config: DataSection
) -> dict[str, list[SplitSource]]:
    """Formats that label different images are all read. Of two that label the same, only one can be meant."""
    asked = [*(config.train or ()), *(config.val or ())]
    fitting = [key for key, own in found.items() if all(splits_named(each, own, folder) for each in asked)]
    entries = {key: labelled_entries(own) for key, own in found.items()}
    images = {key: {entry.image for entry in own} for key, own in entries.items()}

    def gives_way(key: str, main: str) -> bool:
        """A few stray files, or a tool's own files that were converted to an exchange format."""
        count = max(len(images[key]), len(files.get(key, ())))  # also those that have lost their images
        few = count <= max(1, len(images[main]) / 10) and count < len(images[main])
        covered = {entry.image for entry in entries[key] if entry.labels} <= images[main]
        converted = main in EXCHANGE and key not in EXCHANGE and 0 < len(images[key]) < 2 * len(images[main])
        return covered and (few or converted)

    kept = [key for key in found if not any(gives_way(key, main) for main in found)]
    if (
        kept
        and all(images[key] for key in kept)
        and not any(images[a] & images[b] for a, b in combinations(kept, 2))
    ):
        return {key: found[key] for key in kept}
    if len(kept) == 1 or len(fitting) == 1:
        return {key: found[key] for key in (kept if len(kept) == 1 else fitting)}
    seen = "".join(f"\n  {key}: {folder.relative(own[0])}{_more(own)}" for key, own in files.items())
    choices = " or ".join(f"data.format={key}" for key in fitting or found)
    raise UserError(f"{folder.root} holds labels in more than one format. Choose with {choices}.{seen}")


def _nothing_found(folder: Folder, kinds: Kinds, config: DataSection) -> UserError:
    def looks_like(path: str) -> str:
        kind = kinds.get(path) or PACKED.get(suffix(path), "no labels that frcnn knows")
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
    return f" (and {len(files) - shown} more files)" if len(files) > shown else ""
