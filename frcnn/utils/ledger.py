"""The hidden file in an output folder that records which files frcnn wrote there.

Each line has a file's name, a hash of its content, the command that wrote it, and a hash of that command's
inputs. A file whose content no longer has the recorded hash was edited, and so belongs to the user.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from filelock import BaseFileLock, FileLock

LEDGER = ".frcnn-outputs"
LEDGER_LOCK = f"{LEDGER}.lock"
OLD_LEDGER = ".frcnn-predict"  # written by version 0.1, with a name, a size and a time on each line


class LedgerEntry(NamedTuple):
    content_hash: str
    command: str
    inputs_hash: str


class Ledger:
    """The ledger of one folder. Lines are only ever appended, so each line is read once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, list[LedgerEntry]] = defaultdict(list)
        self._bytes_read = 0

    def entries(self) -> dict[str, list[LedgerEntry]]:
        """Return every entry by file name, oldest first, including those that other writers just added."""
        if (self.folder / LEDGER).is_file():
            with (self.folder / LEDGER).open("rb") as stream:
                stream.seek(self._bytes_read)
                lines, newline, _ = stream.read().rpartition(b"\n")  # the last line may be half written
            self._bytes_read += len(lines + newline)
            for name, *fields in _split_lines(lines, columns=4):
                self._entries[name].append(LedgerEntry(*fields))
        return self._entries

    def matching_entries(self, name: str) -> list[LedgerEntry]:
        """Return the entries for the file `name` that match its present content."""
        if name not in self.entries() or not (self.folder / name).is_file():
            return []
        # A writer adds its entry before it moves its file into place. So the ledger is read after the file.
        content = content_hash(self.folder / name)
        return [entry for entry in self.entries()[name] if entry.content_hash == content]

    def add(self, name: str, entry: LedgerEntry) -> None:
        """Append an entry for the file `name`. The caller must hold `lock()`."""
        with (self.folder / LEDGER).open("a", encoding="ascii") as stream:
            stream.write(" ".join(quote(word, errors="surrogateescape") for word in (name, *entry)) + "\n")

    def lock(self) -> BaseFileLock:
        """Return a lock that lets only one thread or process at a time move a file into the folder."""
        return FileLock(self.folder / LEDGER_LOCK, poll_interval=0.005)


def content_hash(file: Path) -> str:
    """Return the hash by which the ledger recognises a file's content."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def in_old_ledger(folder: Path) -> set[str]:
    """Return the paths, relative to `folder`, of the unchanged files that version 0.1's `predict` wrote.

    Only the size is compared, because copying a file changes its modification time.
    """
    if not (folder / OLD_LEDGER).is_file():
        return set()
    return {
        name
        for name, size, _ in _split_lines((folder / OLD_LEDGER).read_bytes(), columns=3)
        if (folder / name).is_file() and str((folder / name).stat().st_size) == size
    }


def _split_lines(content: bytes, columns: int) -> Iterator[list[str]]:
    """Yield the decoded words of each line. A damaged line has the wrong number of words, and is skipped."""
    for line in content.decode("ascii", errors="replace").splitlines():
        if len(words := line.split()) == columns:
            yield [unquote(word, errors="surrogateescape") for word in words]
