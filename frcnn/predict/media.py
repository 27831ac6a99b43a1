"""Finding the images and videos that `predict` reads."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from PIL import Image

from frcnn.data.images.decoding import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import PRELABEL, RANKING, numbered, written_by, written_by_frcnn

log = logging.getLogger(__name__)
AnyPurePath = TypeVar("AnyPurePath", bound=PurePath)

# These formats are probably unreadable. They are tried all the same, so that each such file is reported.
OTHER_IMAGE_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".dcm", ".dng"})
MEDIA_SUFFIXES = IMAGE_SUFFIXES | OTHER_IMAGE_SUFFIXES | VIDEO_SUFFIXES
MULTI_FRAME_SUFFIXES = frozenset({".gif", ".webp", ".tif", ".tiff"})


class Media(NamedTuple):
    """An image or a video to detect objects in."""

    path: Path  # absolute
    name: Path  # relative, and different for each file
    is_video: bool


def find_media(inputs: Sequence[Path], hide_full_paths: bool = False) -> list[Media]:
    """Return each image and video of `inputs` once, and report the files that are skipped.

    Args:
        inputs: Files, and folders to search at any depth.
        hide_full_paths: As for `name_prefixes`.
    """
    inputs = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100, because `resolve` renames links
    folders = [path if path.is_dir() else path.parent for path in inputs]
    prefixes = name_prefixes(folders, hide_full_paths)
    found: dict[Path, Media] = {}
    skipped: set[Path] = set()
    for path, folder in zip(inputs, folders, strict=True):
        for file in _files_below(path) if path == folder else [path]:
            if file == path or file.suffix.lower() in MEDIA_SUFFIXES:
                name = prefixes[folder] / file.relative_to(folder)
                found.setdefault(file, Media(file, name, is_video(file)))
            else:
                skipped.add(file)
    _report_skipped(sorted(skipped - found.keys()))
    if not any(file.exists() for file in found):
        raise UserError(f"There is no image or video at {', '.join(map(str, inputs))}. Check the path.")
    if multi_frame := list(filter(_has_several_frames, found)):
        log.warning(
            "Only the first frame or page is read from %d of the images, such as %s. "
            "To use the others, save them as separate images.",
            *(len(multi_frame), multi_frame[0]),
        )
    return list(found.values())


def name_prefixes(folders: Sequence[AnyPurePath], hide_full_paths: bool) -> dict[AnyPurePath, Path]:
    """Return, for each absolute input folder, the relative path under which its files are listed.

    That is the path below the folder that holds all of `folders`. Folders on different Windows drives have no
    such parent, so each is listed under its own name. With `hide_full_paths`, the same goes for folders that
    share only the root, because their relative paths would spell out the absolute ones.
    """
    levels = zip(*(folder.parts for folder in folders), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if shared > hide_full_paths or len(set(folders)) == 1:
        return {folder: Path(*folder.parts[shared:]) for folder in folders}
    prefixes: dict[AnyPurePath, Path] = {}
    for folder in dict.fromkeys(folders):
        names = numbered(Path(folder.name or "input"), keep_suffix=False)
        prefixes[folder] = next(name for name in names if name not in prefixes.values())
    return prefixes


def _files_below(root: Path) -> Iterator[Path]:
    """Yield the files in `root` at any depth, except for hidden files and frcnn's own outputs."""

    def report(error: OSError) -> None:
        log.warning(
            "The folder %s is skipped, because it cannot be listed (%s).", error.filename, error.strerror
        )

    outputs: set[Path] = set()
    for place, subfolders, names in os.walk(root, onerror=report, followlinks=True):
        folder = Path(place)
        is_link_loop = any(folder.samefile(above) for above in folder.parents)
        holds_prelabels = folder != root and RANKING in written_by(PRELABEL, folder)
        if holds_prelabels:
            log.info("The folder %s is skipped, because it holds pre-labels with copies of images.", folder)
        if is_link_loop or holds_prelabels:
            subfolders.clear()
            continue
        outputs |= {folder / name for name in written_by_frcnn(folder)}
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        files = (folder / name for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file not in outputs)


def is_video(file: Path) -> bool:
    """Decide by the file's extension if it is a known one, and otherwise by its content."""
    if file.suffix.lower() in MEDIA_SUFFIXES or not file.is_file():
        return file.suffix.lower() in VIDEO_SUFFIXES
    from frcnn.predict.video import holds_video  # PyAV is imported only when it is needed

    return holds_video(file)


def _has_several_frames(file: Path) -> bool:
    if file.suffix.lower() in MULTI_FRAME_SUFFIXES:
        # Pillow raises many types for a damaged file, which is reported when it is read.
        with suppress(Exception), Image.open(file) as image:
            return getattr(image, "is_animated", False)
    return False


def _report_skipped(files: Sequence[Path]) -> None:
    if not files:
        return
    counts = Counter(file.suffix.lower() or "without an extension" for file in files).most_common()
    kinds = [f"{number} {suffix}" for suffix, number in counts[:8]] + ["and others"] * (len(counts) > 8)
    log.info(
        "Skipped files that have no image or video extension: %s. To read such a file, give its own path.",
        ", ".join(kinds),
    )
    for file in files:
        log.debug("Skipped %s", file)
