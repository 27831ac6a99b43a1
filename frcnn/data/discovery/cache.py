"""Zips and embedded images, unpacked into the user's cache so that nothing is written beside a dataset."""

import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from frcnn.data.discovery.folder import MAX_FILES
from frcnn.utils.errors import UserError

MAX_UNPACKED_BYTES = 64 << 30
MAX_RATIO, ALWAYS_ALLOWED = 200, 256 << 20  # images and labels never shrink that much
UTF8_NAME = 1 << 11  # a flag of a zip's member


def cache_folder() -> Path:
    """Return the folder that frcnn keeps its cache in. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "frcnn"


def unpacked(file: Path) -> Path:
    """The folder of a zip's content. The same content is unpacked once."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {_name(member): member for member in archive.infolist()}
            members = {
                path: each
                for path, each in members.items()
                if not path.endswith("/") and "__MACOSX" not in path
            }
            size = sum(member.file_size for member in members.values())
            limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_ALLOWED, MAX_RATIO * file.stat().st_size))
            if size > limit or len(members) > MAX_FILES:
                raise UserError(
                    f"{file} unpacks to {size >> 20:,} MiB in {len(members):,} files, and the limits are "
                    f"{limit >> 20:,} MiB and {MAX_FILES:,}. If you trust it, unpack it and give the folder."
                )
            if outside := [path for path in members if Path(path).anchor or ".." in path.split("/")]:
                raise UserError(
                    f"{file} holds {outside[0]}, which lies outside it. Zip the dataset's folder again."
                )

            def unpack(folder: Path) -> None:
                if size > shutil.disk_usage(folder).free:
                    raise OSError(f"{size >> 20:,} MiB are needed")
                for path, member in members.items():  # as plain files, so that no link leads elsewhere
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, (folder / path).open("wb") as target:
                        shutil.copyfileobj(source, target)

            content = ascii([(path, member.CRC, member.file_size) for path, member in members.items()])
            folder = _cached(file, content.encode(), unpack)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise UserError(
            f"{file} cannot be unpacked ({error}). Export it again, or unpack it yourself."
        ) from error
    inside = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def embedded_image(label_file: str, content: bytes) -> str:
    """A file for an image that only its label file holds."""
    name = Path(label_file).stem + (".png" if content.startswith(b"\x89PNG") else ".jpg")
    folder = _cached(
        Path(label_file),
        name.encode(errors="replace") + content,
        lambda folder: (folder / name).write_bytes(content),
    )
    return (folder / name).as_posix()


def _cached(source: Path, content: bytes, fill: Callable[[Path], object]) -> Path:
    """A folder appears whole, so an interrupted or a second process does no harm."""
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


def _name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    with suppress(UnicodeError):
        name = name if member.flag_bits & UTF8_NAME else name.encode("cp437").decode()
    return name.replace("\\", "/")
