"""The files that `predict` reads, and where their drawings go."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from frcnn.data.images.decoding import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import PRELABEL, RANKING, Outputs, numbered, shortened, written_by, written_by_frcnn

# The last are tried too, so that one that cannot be read is named and not passed over.
LOOKED_AT = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif", ".jxl", ".dcm", ".dng"}


class Media(NamedTuple):
    path: Path
    name: str  # its path below the folder that holds all the inputs
    drawing: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_media(inputs: Sequence[Path]) -> dict[Path, Path]:
    """Every file of the inputs once, with its path below the folder that holds all the inputs."""
    inputs = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100, as links keep their own names
    files = [file for path in inputs for file in _files(path)]
    if not any(file.exists() for file in files):
        raise UserError(f"There is no image or video at {', '.join(map(str, inputs))}.")
    folders = [(path if path.is_dir() else path.parent).parts for path in inputs]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))) or 1
    return {file: Path(*file.parts[shared:]) for file in files}


def plan_drawings(files: dict[Path, Path], out: Path, outputs: Outputs) -> list[Media]:
    """Gives each file a drawing's path that is no input's and no other file's."""
    read = {file.resolve() for file in files}
    media, taken = [], set()
    for file, name in files.items():
        for drawing in numbered(_drawing_path(out / name)):
            if (
                str(drawing).casefold() not in taken
                and drawing.resolve() not in read
                and outputs.may_write(drawing)
            ):
                break
        taken.add(str(drawing).casefold())
        media.append(Media(file, name.as_posix(), drawing))
    return media


def _files(path: Path) -> Iterator[Path]:
    """A folder's images and videos at any depth, but no hidden ones, drawings or copies of `predict`'s."""
    if not path.is_dir():
        yield path
        return
    drawings: set[Path] = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        is_loop = any(Path(folder).samefile(above) for above in Path(folder).parents)
        if is_loop or (Path(folder) != path and RANKING in written_by(PRELABEL, Path(folder))):
            subfolders.clear()
            continue
        drawings |= {Path(folder, name) for name in written_by_frcnn(Path(folder))}
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() in LOOKED_AT and file not in drawings:
                yield file


def _drawing_path(path: Path) -> Path:
    """a.jpg stays a.jpg, and a.png becomes a.png.jpg."""
    suffix = ".mp4" if path.suffix.lower() in VIDEO_SUFFIXES else ".jpg"
    stem = path.stem if path.suffix.lower() == suffix else path.name
    return path.with_name(shortened(stem) + suffix)
