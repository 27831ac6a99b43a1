"""Writing a file so that a reader finds either the old content or all of the new content."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. When the block ends without an error, that file replaces `path`.

    Each call has its own scratch file, so several threads or processes may write at the same time.
    """
    scratch = path.with_name(f".{path.name[:40]}.{secrets.token_hex(8)}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file at `path` with `content` in one step. Text is written as UTF-8."""
    with atomically(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
