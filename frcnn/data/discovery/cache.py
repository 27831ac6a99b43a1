"""Unpacking zips and embedded images into the user's cache, so that nothing is written beside a dataset."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from frcnn.data.discovery.folder import MAX_FILES
from frcnn.data.discovery.zip_names import member_names
from frcnn.utils.errors import UserError

MAX_UNPACKED_BYTES = 64 << 30
MAX_RATIO, ALWAYS_ALLOWED = 200, 256 << 20  # real images and labels never compress by this ratio
ENCRYPTED_FLAG = 1
LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".txt", ".yaml", ".yml")
MAX_LABEL_BYTES = 128 << 20  # how much label text is searched for the names of files


def cache_folder() -> Path:
    """Return the folder that frcnn keeps its cache in. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "frcnn"


def unpacked(file: Path) -> Path:
    """Return a folder that holds the content of the zip `file`. The same content is unpacked only once."""
    with _reading(file):
        archive = ZipFile(file)
    with archive:
        _check_members(file, archive.infolist())
        names = member_names(str(file), archive.infolist(), partial(_label_text, file, archive))
        members = {
            name: member
            for name, member in zip(names, archive.infolist(), strict=True)
            if not name.endswith("/") and "__MACOSX" not in name
        }
        if outside := [name for name in members if Path(name).anchor or ".." in name.split("/")]:
            raise UserError(
                f"{file} holds the path {outside[0]}, which lies outside it. Zip the dataset's folder again."
            )
        content = ascii([(name, member.CRC, member.file_size) for name, member in members.items()])
        folder = _cached(file, content.encode(), partial(_extract, file, archive, members))
    inside = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def embedded_image(label_file: str, content: bytes) -> str:
    """Write an image that is stored inside `label_file` to the cache, and return its path."""
    name = Path(label_file).stem + (".png" if content.startswith(b"\x89PNG") else ".jpg")
    folder = _cached(
        Path(label_file),
        name.encode(errors="replace") + content,
        lambda folder: (folder / name).write_bytes(content),
    )
    return (folder / name).as_posix()


def _check_members(file: Path, members: Sequence[ZipInfo]) -> None:
    """Refuse a zip that needs a password, or that is over the limits."""
    if any(member.flag_bits & ENCRYPTED_FLAG for member in members):
        raise UserError(f"{file} is protected by a password. Unpack it yourself and give the folder.")
    size = sum(member.file_size for member in members)
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_ALLOWED, MAX_RATIO * file.stat().st_size))
    if size > limit or len(members) > MAX_FILES:
        raise UserError(
            f"{file} unpacks to {size >> 20:,} MiB in {len(members):,} files, and the limits are "
            f"{limit >> 20:,} MiB and {MAX_FILES:,} files. If you trust it, unpack it and give the folder."
        )


def _extract(file: Path, archive: ZipFile, members: Mapping[str, ZipInfo], folder: Path) -> None:
    """Write every member as a plain file, so that no symbolic link can lead out of `folder`."""
    size = sum(member.file_size for member in members.values())
    if size > shutil.disk_usage(folder).free:
        raise OSError(f"it needs {size >> 20:,} MiB of free disk space")
    for name, member in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as target:
            target.writelines(_chunks(file, archive, member))


def _label_text(file: Path, archive: ZipFile) -> str:
    """Return the text of the zip's label files, up to `MAX_LABEL_BYTES`."""
    text = bytearray()
    for member in archive.infolist():
        if member.filename.lower().endswith(LABEL_SUFFIXES) and len(text) < MAX_LABEL_BYTES:
            with _reading(file), archive.open(member) as source:
                text += source.read(MAX_LABEL_BYTES - len(text)) + b"\n"
    return text.decode(errors="replace")


def _chunks(file: Path, archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    with _reading(file), archive.open(member) as source:
        while chunk := source.read(1 << 20):
            yield chunk


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn any failure to read the zip into a `UserError`. Each decompressor has its own exceptions."""
    try:
        yield
    except NotImplementedError as error:
        raise UserError(
            f"{file} cannot be unpacked, because Python does not support its compression method. "
            "Unpack it yourself and give the folder."
        ) from error
    except Exception as error:
        raise UserError(
            f"{file} cannot be unpacked, because it is damaged or unreadable "
            f"({str(error) or type(error).__name__}). Export or download it again."
        ) from error


def _cached(source: Path, content: bytes, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder for `content`, and call `fill` to write it if it does not exist.

    The folder appears only when it is complete, so an interruption or a second process does no harm.
    """
    cache = cache_folder()
    folder = cache / hashlib.sha256(content).hexdigest()[:16]
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache, prefix=".partial-") as scratch:
                (new := Path(scratch, "new")).mkdir()
                fill(new)
                new.rename(folder)
    except OSError as error:
        if not folder.is_dir():
            raise UserError(
                f"{source} cannot be unpacked into {cache} ({error}). Set XDG_CACHE_HOME to another folder."
            ) from error
    return folder
