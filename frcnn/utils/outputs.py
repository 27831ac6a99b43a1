"""The one rule by which every command writes its results.

A command replaces only what the same command wrote earlier, and only with a finished result. Interrupted work
is kept beside the finished result, with `.partial` in its name. `ledger.py` records who wrote which file.
"""

import filecmp
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from frcnn.utils.errors import UserError
from frcnn.utils.ledger import Ledger, LedgerEntry, content_hash, in_old_ledger

log = logging.getLogger(__name__)
PRELABEL = "predict --format"  # the ledger's name for the command that writes pre-labels
RANKING = "ranking.csv"  # every folder of pre-labels has this file


def written_by_frcnn(folder: Path) -> set[str]:
    """Return the paths, relative to `folder`, of the files that a command wrote and nobody has edited."""
    ledger = Ledger(folder)
    return set(filter(ledger.matching_entries, list(ledger.entries()))) | in_old_ledger(folder)


def written_by(command: str, folder: Path) -> dict[str, bool]:
    """Return the name of each file that `command` ever wrote in `folder`, and whether it is unchanged."""
    ledger = Ledger(folder)
    latest = {name: each for name, own in ledger.entries().items() for each in own if each.command == command}
    return {name: entry in ledger.matching_entries(name) for name, entry in latest.items()}


class Outputs:
    """Writes the files of one call of a command. Each thread needs its own `Outputs`.

    Call a `claim_` method before the work starts. It writes nothing, and raises a `UserError` if the results
    would replace a file that must be kept.

    Args:
        command: The name of the command, as the ledger records it.
        inputs: The paths and settings that make this call's results differ from those of another call.
    """

    def __init__(self, command: str, inputs: Sequence[Path | str] = ()) -> None:
        self.command, self.inputs = command, inputs
        self._partial_command = f"{command} (partial)"
        self._ledgers: dict[Path, Ledger] = {}
        self._inputs_hashes: dict[Path, str] = {}

    def claim_folder(self, folder: Path, patterns: Sequence[str]) -> Path:
        """Check that files matching the glob `patterns` may be written in the user's `folder`. Return it."""
        if folder.is_file():
            raise UserError(f"--out takes a folder, but {folder} is a file. Choose another --out.")
        for pattern in patterns:
            _require_writable((folder / pattern).parent, "--out")
        if protected := self._first_protected(folder, patterns):
            raise self._refusal(protected, "--out")
        return folder

    def claim_file(self, file: Path, option: str) -> Path:
        """Check that the `file` which the user gave with `option` may be written. Return its real path.

        The file may hold this command's results for other inputs. Writing then renames those results first.
        """
        if file.is_dir():
            raise UserError(f"{option} takes a file name, but {file} is a folder. Add a file name to it.")
        if _is_stream(file):
            return file
        file = file.resolve() if file.is_symlink() else file
        _require_writable(file.parent, option)
        if not (self.may_write(file) or self._entries(file, self.command)):
            raise self._refusal(file, option)
        return file

    def claim_default(self, usual: Path, patterns: Sequence[str] = ()) -> Path:
        """Return the default output path `usual`, with a number added if it holds other results.

        With `patterns`, the path is a folder for files that match those glob patterns.
        """

        def is_free(path: Path) -> bool:
            if patterns:
                return not (path.is_file() or self._first_protected(path, patterns))
            return self.may_write(path)

        path = next(filter(is_free, numbered(usual, keep_suffix=not patterns)))
        _require_writable(path if patterns else path.parent, "--out")
        if path != usual:
            log.warning("%s holds other results, so the new results are written to %s.", usual, path.name)
        return path

    def may_write(self, file: Path) -> bool:
        """Return whether `file` is absent, empty, or this command's unedited result for the same inputs."""
        if not os.path.lexists(file):
            return True
        if file.is_symlink() or not file.is_file():
            return False
        return not file.stat().st_size or self._is_for_same_inputs(file, self.command)

    @contextmanager
    def writing(self, file: Path, keep_partial: bool = False) -> Iterator[Path]:
        """Yield a scratch path with the suffix of `file`. When the block ends, that file replaces `file`.

        If the block raises, `file` stays as it was. With `keep_partial`, what was written so far is then kept
        under a name such as detections.partial.json, until a finished result replaces it.
        """
        if _is_stream(file):
            yield file
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = file.with_name(f".partial-{secrets.token_hex(8)}{file.suffix}")
        try:
            try:
                yield scratch
            except BaseException:
                if keep_partial and scratch.exists():
                    self._keep_partial(scratch, file)
                raise
            if scratch.exists():
                self._put_in_place(scratch, file)
                if keep_partial:
                    self._remove_partials(file)
        finally:
            scratch.unlink(missing_ok=True)

    @contextmanager
    def writing_in_place(self, file: Path) -> Iterator[Path]:
        """Create and yield `file`, which must not exist, for a result that is read while it grows."""
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(exist_ok=False)
        try:
            yield file
        finally:
            with self._ledger(file.parent).lock():
                if file.exists():
                    self._record_and_move(file, file, self.command)

    def write(self, file: Path, content: bytes | str | Iterable[str]) -> None:
        """Write bytes, or text as UTF-8, to `file`. Long text may come in parts."""
        with self.writing(file) as scratch, scratch.open("ab" if _is_stream(file) else "wb") as stream:
            for part in [content] if isinstance(content, bytes | str) else content:
                stream.write(part.encode(errors="replace") if isinstance(part, str) else part)

    def write_json(self, file: Path, content: Any) -> None:
        """Write `content` to `file` as indented JSON."""
        self.write(file, json.dumps(content, indent=2) + "\n")

    def set_aside(self, file: Path) -> None:
        """Rename an earlier result to NAME-earlier, so that a new result can take its name."""
        with self._ledger(file.parent).lock():
            self._rename_to_earlier(file)

    def _put_in_place(self, scratch: Path, file: Path) -> None:
        with self._ledger(file.parent).lock():
            if not self.may_write(file):
                if not self._entries(file, self.command):
                    raise self._refusal(file, "--out")
                self._rename_to_earlier(file)
            self._record_and_move(scratch, file, self.command)

    def _rename_to_earlier(self, file: Path) -> None:
        names = numbered(file.with_stem(f"{file.stem}-earlier"))
        earlier = next(path for path in names if not os.path.lexists(path))
        self._record_and_move(file, earlier, "earlier")
        log.info("The earlier %s was renamed to %s.", file, earlier.name)

    def _keep_partial(self, scratch: Path, file: Path) -> None:
        """Keep unfinished work beside `file`. It replaces nothing, not even other unfinished work."""
        with self._ledger(file.parent).lock():
            for partial in _partial_names(file):
                if not os.path.lexists(partial):
                    self._record_and_move(scratch, partial, self._partial_command)
                if not scratch.exists() or filecmp.cmp(scratch, partial, shallow=False):
                    break
        log.warning("%s could not be finished. The work so far is in %s.", file, partial.name)

    def _remove_partials(self, file: Path) -> None:
        with self._ledger(file.parent).lock():
            for partial in takewhile(os.path.lexists, _partial_names(file)):
                if self._is_for_same_inputs(partial, self._partial_command):
                    partial.unlink()

    def _record_and_move(self, source: Path, target: Path, command: str) -> None:
        """Record `source` in the ledger, and then move it to `target`.

        In this order, a process that is killed in between leaves no file that the ledger does not list.
        """
        entry = LedgerEntry(content_hash(source), command, self._inputs_hash(target.parent))
        self._ledger(target.parent).add(target.name, entry)
        source.replace(target)

    def _first_protected(self, folder: Path, patterns: Sequence[str]) -> Path | None:
        files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
        return next((file for file in files if not self.may_write(file)), None)

    def _is_for_same_inputs(self, file: Path, command: str) -> bool:
        return self._inputs_hash(file.parent) in [entry.inputs_hash for entry in self._entries(file, command)]

    def _entries(self, file: Path, command: str) -> list[LedgerEntry]:
        """Return the ledger's entries which say that `command` wrote the present content of `file`."""
        return [
            each for each in self._ledger(file.parent).matching_entries(file.name) if each.command == command
        ]

    def _ledger(self, folder: Path) -> Ledger:
        return self._ledgers.setdefault(folder, Ledger(folder))

    def _inputs_hash(self, folder: Path) -> str:
        """Hash the inputs. Paths are relative to `folder`, so that a run can be moved with its results."""
        if folder not in self._inputs_hashes:
            words = {_relative(each, folder) if isinstance(each, Path) else each for each in self.inputs}
            self._inputs_hashes[folder] = hashlib.sha256(ascii(sorted(words)).encode()).hexdigest()[:16]
        return self._inputs_hashes[folder]

    def _refusal(self, file: Path, option: str) -> UserError:
        cause = "holds the results for other inputs or settings"
        if not self._entries(file, self.command):
            cause = f"was not written by `{self.command}`, or has been edited"
        return UserError(
            f"{file} would be replaced, but it {cause}. Choose another {option}, or move the file away."
        )


def numbered(path: Path, keep_suffix: bool = True) -> Iterator[Path]:
    """Yield `path`, and then numbered variants of it: a.jpg, a-2.jpg, a-3.jpg and so on."""
    yield path
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    yield from (path.with_name(f"{stem}-{number}{suffix}") for number in count(2))


def shortened(name: str) -> str:
    """Return at most the first 200 bytes of `name`. A file name may have 255, so a suffix still fits."""
    while len(name.encode(errors="replace")) > 200:
        name = name[: min(len(name) - 1, 200)]
    return name


def _partial_names(file: Path) -> Iterator[Path]:
    return numbered(file.with_stem(f"{file.stem}.partial"))


def _relative(path: Path, folder: Path) -> str:
    """Return `path` relative to `folder`, or as an absolute path if it is on another Windows drive."""
    try:
        return os.path.relpath(path.resolve(), folder.resolve())
    except ValueError:
        return str(path.resolve())


def _is_stream(file: Path) -> bool:
    """Return whether `file` is a pipe or a device, such as /dev/stdout, and so has no content to lose."""
    return file.is_fifo() or file.is_char_device() or file.parent in (Path("/dev"), Path("/dev/fd"))


def _require_writable(folder: Path, option: str) -> None:
    folders = (folder.absolute(), *folder.absolute().parents)
    nearest = next(filter(os.path.lexists, folders), folders[-1])  # a Windows drive may not exist
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not a folder that can be written to. Choose another {option}.")
