"""Fetching VOC, BCCD and torchvision's COCO weights into their default places."""

import hashlib
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from torchvision.datasets.voc import DATASET_YEAR_DICT
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from frcnn.atomic import atomically
from frcnn.config.data import Data
from frcnn.errors import UserError
from frcnn.progress import Progress

VOC_ROOT, BCCD_ROOT = Path("data/VOCdevkit"), Path("data/BCCD")
BCCD_COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"
COCO_WEIGHTS_URL = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url
TIMEOUT_SECONDS = 8


class Archive(NamedTuple):
    url: str
    md5: str | None
    inner: str  # the folder in the archive
    target: Path  # where that folder goes
    marker: str  # a file in it that only this archive brings

    @property
    def local(self) -> Path:
        """Where a copy fetched by hand is looked for."""
        return Path("data", self.url.rpartition("/")[2])


def archives_for(config: Data) -> list[Archive]:
    """What the named splits need. Nothing is ever downloaded into a folder of the user's choice."""
    root = config.root and config.root.resolve()
    if root == BCCD_ROOT.resolve():
        url = f"https://github.com/Shenggan/BCCD_Dataset/archive/{BCCD_COMMIT}.tar.gz"
        return [
            Archive(url, None, f"BCCD_Dataset-{BCCD_COMMIT}/BCCD", BCCD_ROOT, "ImageSets/Main/trainval.txt")
        ]
    archives = []
    for split in (*(config.train or ()), *(config.val or ())) if root == VOC_ROOT.resolve() else ():
        year, _, part = split.removeprefix("VOC").partition("/")
        if release := DATASET_YEAR_DICT.get(f"{year}-test" if part == "test" else year):
            marker = f"ImageSets/Main/{'test' if part == 'test' else 'trainval'}.txt"
            archives.append(
                Archive(release["url"], release["md5"], release["base_dir"], VOC_ROOT / f"VOC{year}", marker)
            )
    return archives


def fetch_missing(archives: Sequence[Archive], progress: Progress) -> None:
    for archive in archives:
        if (archive.target / archive.marker).exists():
            continue
        archive.local.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.local.parent, prefix=".download-") as scratch:
            file = archive.local if archive.local.exists() else Path(scratch, "archive")
            try:
                if not file.exists():
                    _download(archive.url, file, progress)
            except (OSError, HTTPException) as error:
                raise UserError(_offline_message(archives, error)) from error
            _unpack(archive, file, Path(scratch))


def fetch_coco_weights(path: Path | None, progress: Progress, url: str = COCO_WEIGHTS_URL) -> None:
    """Only when `path` is their absent default. The file's name ends in the start of its SHA-256."""
    default = Path("data", url.rpartition("/")[2])
    if path is None or path.exists() or path.resolve() != default.resolve():
        return
    default.parent.mkdir(exist_ok=True)
    try:
        with atomically(default) as file:
            _download(url, file, progress)
            if not hashlib.sha256(file.read_bytes()).hexdigest().startswith(default.stem.rpartition("-")[2]):
                raise ConnectionError("the copy is damaged")
    except (OSError, HTTPException) as error:
        raise UserError(
            f"The COCO weights could not be downloaded ({getattr(error, 'reason', error)}). Set "
            f"train.init_from=PATH to a copy that you have, or fetch this elsewhere:"
            f"\n  {url}\n    as {default}"
        ) from error


def _download(url: str, file: Path, progress: Progress) -> None:
    task = f"Downloading {url.rpartition('/')[2]}"
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, file.open("wb") as out:
        total = int(response.headers.get("Content-Length", 0))
        while chunk := response.read(1 << 20):
            out.write(chunk)
            progress(task, out.tell(), total, f"{out.tell() >> 20} MiB")
        if out.tell() < total:
            raise ConnectionError("the connection closed early")
        if not total:
            progress(task, out.tell(), out.tell())


def _unpack(archive: Archive, file: Path, scratch: Path) -> None:
    damaged = UserError(
        f"The copy of {archive.url} is damaged. Remove {archive.local} if it exists, and retry."
    )
    with file.open("rb") as stream:
        if archive.md5 and hashlib.file_digest(stream, "md5").hexdigest() != archive.md5:
            raise damaged
    try:
        with tarfile.open(file) as tar:
            tar.extractall(scratch, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise damaged from error
    unpacked = scratch / archive.inner
    marker = unpacked / archive.marker
    if not marker.is_file():
        raise damaged
    # The marker moves last, so an interrupted move is done again. Files that are there already stay.
    for path in sorted(
        (path for path in unpacked.rglob("*") if path.is_file()), key=lambda path: path == marker
    ):
        destination = archive.target / path.relative_to(unpacked)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if not destination.exists():
            path.replace(destination)


def _offline_message(archives: Sequence[Archive], error: Exception) -> str:
    missing = dict.fromkeys(archive for archive in archives if not (archive.target / archive.marker).exists())
    wanted = "".join(f"\n  {archive.url}\n    as {archive.local}" for archive in missing)
    return (
        f"The dataset is not in its folder, and the download failed ({getattr(error, 'reason', error)}).\n"
        f"Set data.root=PATH to a copy that you have, or fetch these elsewhere and save them:{wanted}"
    )
