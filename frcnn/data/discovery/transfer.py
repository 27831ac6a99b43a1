"""Downloading one file, with retries, mirrors, and resuming from the bytes that have arrived.

The download helpers of PyTorch and torchvision cannot resume, which matters for VOC's 2 GB on a slow server.
"""

import hashlib
import time
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from frcnn.utils.progress import Progress

TIMEOUT_SECONDS = 8
PAUSE_SECONDS = (0, 1, 3)  # the pause before each attempt; an attempt that makes progress resets the count


class DownloadFailed(Exception):
    """No source delivered the file. The message is the cause of the last failure."""


class Checksum(NamedTuple):
    """The expected hash of a file."""

    algorithm: str
    start: str  # the hexadecimal digest, or its first digits

    def matches(self, file: Path) -> bool:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, self.algorithm).hexdigest().startswith(self.start)


def download(urls: Sequence[str], file: Path, checksum: Checksum | None, progress: Progress) -> None:
    """Download `file` from the first of `urls` that works.

    `file` appears only when it is complete. A partial download is kept beside it, for a later call to resume.
    """
    partial = file.with_name(f".{file.name.lstrip('.')}.partial")
    furthest, failures, cause = _size(partial), 0, ""
    while failures < len(PAUSE_SECONDS):
        time.sleep(PAUSE_SECONDS[failures])
        for url in urls:
            try:
                # Resume only with a checksum, since nothing else shows that the pieces belong together.
                _fetch(url, partial, _size(partial) if checksum else 0, progress)
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error))
                continue
            if checksum is None or checksum.matches(partial):
                partial.replace(file)
                return
            partial.unlink()
            cause = "the copy is damaged"
        failures = 0 if _size(partial) > furthest else failures + 1
        furthest = max(furthest, _size(partial))
    raise DownloadFailed(cause)


def _fetch(url: str, partial: Path, start: int, progress: Progress) -> None:
    """Write the file at `url` to `partial`, from the byte `start` if the server supports that."""
    request = Request(url, headers={"User-Agent": "frcnn"} | ({"Range": f"bytes={start}-"} if start else {}))
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to send
        raise
    task = f"Downloading {url.rpartition('/')[2]}"
    with response, partial.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as out:
        total = 0 if response.length is None else out.tell() + response.length
        while chunk := response.read1(1 << 20):
            out.write(chunk)
            progress(task, out.tell(), total, f"{out.tell() >> 20} MiB")
        if out.tell() < total:
            raise ConnectionError("the connection closed early")
        if not total:
            progress(task, out.tell(), out.tell())


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0
