"""The files that `predict` reads, and where their drawings go."""

import os
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from frcnn.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from frcnn.errors import UserError

# The last are tried too, so that one that cannot be read is named and not passed over.
LOOKED_AT = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".avif", ".heic", ".heif", ".jxl", ".dcm", ".dng"}
DETECTIONS = "detections.json"
LEDGER = ".frcnn-predict"  # the files in an output folder that `predict` wrote, and so may replace


class Media(NamedTuple):
    path: Path
    name: str  # its path below the folder that holds all the inputs
    drawing: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def plan_media(inputs: Sequence[Path], out: Path) -> list[Media]:
    """Every file of the inputs once, each with a drawing's path that is no input's and no other file's."""
    inputs = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100, as links keep their own names
    files = list(dict.fromkeys(file for path in inputs for file in _files(path)))
    if not any(file.exists() for file in files):
        raise UserError(f"There is no image or video at {', '.join(map(str, inputs))}.")
    folders = [(path if path.is_dir() else path.parent).parts for path in inputs]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))) or 1

    read, ours = {file.resolve() for file in files}, _written(out)

    def is_free(path: Path) -> bool:
        return not os.path.lexists(path) or (path.resolve() in ours and path.resolve() not in read)

    if not is_free(out / DETECTIONS):
        raise UserError(f"{out / DETECTIONS} is there already, and not from predict. Choose another --out.")
    media, taken = [], set()
    for file in files:
        name = Path(*file.parts[shared:])
        for drawing in _drawing_paths(out / name):
            if is_free(drawing) and str(drawing).casefold() not in taken:
                break
        taken.add(str(drawing).casefold())
        media.append(Media(file, name.as_posix(), drawing))
    return media


def note_written(out: Path, file: Path) -> None:
    if file.exists():
        with (out / LEDGER).open("a") as ledger:
            print(_entry(out, file), file=ledger)


def _files(path: Path) -> Iterator[Path]:
    """A folder's images and videos at any depth, but not hidden ones or the drawings of an earlier call."""
    if not path.is_dir():
        yield path
        return
    drawings: set[Path] = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        if any(Path(folder).samefile(above) for above in Path(folder).parents):  # a link in a circle
            subfolders.clear()
            continue
        drawings |= _written(Path(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() in LOOKED_AT and file.resolve() not in drawings:
                yield file


def _drawing_paths(path: Path) -> Iterator[Path]:
    """a.jpg stays a.jpg, and a.png becomes a.png.jpg. Then come the same with a number."""
    suffix = ".mp4" if path.suffix.lower() in VIDEO_SUFFIXES else ".jpg"
    stem = path.stem if path.suffix.lower() == suffix else path.name
    for attempt in count(1):
        yield path.with_name(stem[:200] + f"-{attempt}" * (attempt > 1) + suffix)


def _written(folder: Path) -> set[Path]:
    """The files that are still as `predict` wrote them."""
    lines = (folder / LEDGER).read_text().splitlines() if (folder / LEDGER).exists() else []
    noted = [(folder / unquote(line.partition(" ")[0], errors="surrogateescape"), line) for line in lines]
    return {file.resolve() for file, line in noted if file.is_file() and _entry(folder, file) == line}


def _entry(folder: Path, file: Path) -> str:
    name = quote(file.relative_to(folder).as_posix(), errors="surrogateescape")
    return f"{name} {file.stat().st_size} {file.stat().st_mtime_ns}"
