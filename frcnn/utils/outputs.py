"""One rule for writing: a command replaces only what the same command wrote earlier.

A hidden ledger in each folder has a line for every file that a command wrote there: its name, a hash of its
content, the command and a hash of the command's inputs. So a file that was edited since is the user's.
"""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
LEDGER = ".frcnn-outputs"
PRELABEL, RANKING = "predict --format", "ranking.csv"  # a command, and the file that marks its folder
OLD_LEDGER = ".frcnn-predict"  # version 0.1's, with a name, a size and a time on each line


class RecordedOutput(NamedTuple):
    content: str
    command: str
    inputs: str


def written_by_frcnn(folder: Path) -> set[str]:
    """The names, relative to `folder`, of the files that are still as a command wrote them."""
    unchanged = {name for name, entries in _read_ledger(folder).items() if _current(folder / name, entries)}
    return unchanged | written_by_old_predict(folder)


def written_by(command: str, folder: Path) -> dict[str, bool]:
    """The names of the files that `command` ever wrote in `folder`, and whether each is unchanged since."""
    return {
        name: bool(_current(folder / name, own[-1:]))
        for name, entries in _read_ledger(folder).items()
        if (own := [entry for entry in entries if entry.command == command])
    }


def written_by_old_predict(folder: Path) -> set[str]:
    """These may lie in subfolders. Copying changes a file's time, so its size has to do."""
    return {
        name
        for name, size, _ in _ledger_lines(folder / OLD_LEDGER, fields=3)
        if (folder / name).is_file() and str((folder / name).stat().st_size) == size
    }


class Outputs:
    """The files of one call of a command. A `claim_` method refuses before the work, and writes nothing.

    `inputs` are the paths and settings that make this call's results differ from another's.
    """

    def __init__(self, command: str, inputs: Sequence[Path | str] = ()) -> None:
        self.command, self.inputs = command, inputs
        self._ledgers: dict[Path, dict[str, list[RecordedOutput]]] = {}
        self._keys: dict[Path, str] = {}

    def claim_folder(self, folder: Path, patterns: Sequence[str]) -> Path:
        """A folder that the user named, for files that match the glob `patterns`."""
        if folder.is_file():
            raise UserError(f"--out takes a folder, and {folder} is a file.")
        for pattern in patterns:
            _require_writable((folder / pattern).parent, "--out")
        if taken := self._taken(folder, patterns):
            raise self._refusal(taken, "--out")
        return folder

    def claim_file(self, file: Path, option: str) -> Path:
        """A file that the user named. If it holds this command's results for other inputs, they are kept."""
        if file.is_dir():
            raise UserError(f"{option} takes a file name, and {file} is a folder.")
        if _is_stream(file):
            return file
        file = file.resolve() if file.is_symlink() else file
        _require_writable(file.parent, option)
        if not (self.may_write(file) or self._own_entries(file)):
            raise self._refusal(file, option)
        return file

    def claim_default(self, usual: Path, patterns: Sequence[str] = ()) -> Path:
        """`usual` or, if that is taken, the same with a number. With `patterns` it is a folder."""

        def is_free(path: Path) -> bool:
            return not (path.is_file() or self._taken(path, patterns)) if patterns else self.may_write(path)

        path = next(filter(is_free, numbered(usual, keep_suffix=not patterns)))
        _require_writable(path if patterns else path.parent, "--out")
        if path != usual:
            log.warning("%s holds other results, which stay. These go to %s.", usual, path.name)
        return path

    def may_write(self, file: Path) -> bool:
        """Whether nothing would be lost: there is no such file, it is empty, or this same call wrote it."""
        if not os.path.lexists(file):
            return True
        if file.is_symlink() or not file.is_file():
            return False
        key = self._key(file.parent)
        return not file.stat().st_size or any(entry.inputs == key for entry in self._own_entries(file))

    @contextmanager
    def writing(self, file: Path) -> Iterator[Path]:
        """Yields a scratch path with the same suffix. If it gets written, it then becomes `file`."""
        if _is_stream(file):
            yield file
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = file.with_name(f".partial-{os.getpid()}{file.suffix}")
        try:
            yield scratch
            if scratch.exists():
                self._put_in_place(scratch, file)
        finally:
            scratch.unlink(missing_ok=True)

    def write(self, file: Path, content: bytes | str | Iterable[str]) -> None:
        with self.writing(file) as scratch, scratch.open("ab" if _is_stream(file) else "wb") as stream:
            for part in [content] if isinstance(content, bytes | str) else content:
                stream.write(part.encode(errors="replace") if isinstance(part, str) else part)

    def write_json(self, file: Path, content: Any) -> None:
        self.write(file, json.dumps(content, indent=2) + "\n")

    def _put_in_place(self, scratch: Path, file: Path) -> None:
        if not self.may_write(file):
            if not self._own_entries(file):
                raise self._refusal(file, "--out")
            set_aside(file)
        _note(
            file, RecordedOutput(_hash(scratch), self.command, self._key(file.parent))
        )  # first, in case of a kill
        scratch.replace(file)

    def _taken(self, folder: Path, patterns: Sequence[str]) -> Path | None:
        files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
        return next((file for file in files if not self.may_write(file)), None)

    def _own_entries(self, file: Path) -> list[RecordedOutput]:
        if file.parent not in self._ledgers:
            self._ledgers[file.parent] = _read_ledger(file.parent)
        entries = _current(file, self._ledgers[file.parent].get(file.name, []))
        return [entry for entry in entries if entry.command == self.command]

    def _key(self, folder: Path) -> str:
        """Paths count from `folder`, so that a run that is moved with its results stays the same input."""
        if folder not in self._keys:
            words = {
                os.path.relpath(word.resolve(), folder.resolve()) if isinstance(word, Path) else word
                for word in self.inputs
            }
            self._keys[folder] = hashlib.sha256(ascii(sorted(words)).encode()).hexdigest()[:16]
        return self._keys[folder]

    def _refusal(self, file: Path, option: str) -> UserError:
        cause = "holds the results for other inputs or settings"
        if not self._own_entries(file):
            cause = f"is not one that `{self.command}` wrote, or was edited since"
        return UserError(
            f"{file} would be replaced, and it {cause}. Choose another {option}, or move the file away."
        )


def numbered(path: Path, keep_suffix: bool = True) -> Iterator[Path]:
    """a.jpg, a-2.jpg, a-3.jpg and so on."""
    yield path
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    yield from (path.with_name(f"{stem}-{number}{suffix}") for number in count(2))


def shortened(name: str) -> str:
    """At most 200 bytes of it, which leaves room in a file name's 255."""
    while len(name.encode(errors="replace")) > 200:
        name = name[: min(len(name) - 1, 200)]
    return name


def set_aside(file: Path) -> None:
    """Frees the name of an earlier result without losing it."""
    names = numbered(file.with_stem(f"{file.stem}-earlier"))
    aside = next(path for path in names if not os.path.lexists(path))
    _note(aside, RecordedOutput(_hash(file), "earlier", "-"))
    file.rename(aside)
    log.info("The earlier %s is kept as %s.", file, aside.name)


def _is_stream(file: Path) -> bool:
    """Such as /dev/stdout, which holds nothing to lose."""
    return file.is_fifo() or file.is_char_device() or file.parent in (Path("/dev"), Path("/dev/fd"))


def _require_writable(folder: Path, option: str) -> None:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not a folder that can be written to. Name another with {option}.")


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def _current(file: Path, entries: Sequence[RecordedOutput]) -> list[RecordedOutput]:
    """The entries that describe the file as it is now."""
    content = _hash(file) if entries and file.is_file() else None
    return [entry for entry in entries if entry.content == content]


def _note(file: Path, entry: RecordedOutput) -> None:
    with (file.parent / LEDGER).open("a", encoding="ascii") as ledger:
        ledger.write(" ".join(quote(word, errors="surrogateescape") for word in (file.name, *entry)) + "\n")


def _read_ledger(folder: Path) -> dict[str, list[RecordedOutput]]:
    entries = defaultdict(list)
    for name, *fields in _ledger_lines(folder / LEDGER, fields=4):
        entries[name].append(RecordedOutput(*fields))
    return entries


def _ledger_lines(ledger: Path, fields: int) -> Iterator[list[str]]:
    for line in ledger.read_text("ascii", errors="replace").splitlines() if ledger.is_file() else ():
        if len(words := line.split()) == fields:
            yield [unquote(word, errors="surrogateescape") for word in words]
