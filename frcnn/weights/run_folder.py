"""The run folder, which a training writes and the other commands read."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from frcnn.utils.errors import UserError
from frcnn.utils.text import printable

RUNS = Path("runs")
LOCK = ".lock"
STAMP = re.compile(r"-\d{8}-\d{6}(-\d+)?$")  # the date and time at the end of a new folder's name


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files. docs/training.md says what each holds."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @classmethod
    def of(cls, weights: Path) -> Self:
        """Return the run folder that a weights file or a checkpoint lies in, if it lies in one."""
        above = cls(weights.absolute().parent.parent)
        return above if weights.absolute().parent == above.checkpoints else cls(weights.parent)

    @property
    def best_weights(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def best_scores(self) -> Path:
        return self.path / "best.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def record(self) -> Path:
        """The file with the checksums and decisions that resuming needs."""
        return self.path / "run.json"

    @property
    def history(self) -> Path:
        """The private file that says where the data is and which images were used."""
        return self.path / "history.npz"

    @property
    def holdout(self) -> Path:
        return self.path / "holdout.json"

    @property
    def explosion(self) -> Path:
        """The file that tells a resumed run that the loss exploded earlier."""
        return self.path / "explosion.json"

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Lock the folder against other trainings, and write the log to train.log, debug lines included."""
        with _locked(self.path / LOCK), _logging_to(self.log):
            for leftover in self.path.glob(".*.partial"):  # from a training that was killed while writing
                if leftover.is_file():
                    leftover.unlink()
            yield self

    @classmethod
    @contextmanager
    def create(cls, out: Path | None, name: str) -> Iterator[Self]:
        """Make and claim the folder `out`. Without `out`, make a new folder under `runs/`."""
        run = cls(out or _new_folder(name))
        run.path.mkdir(parents=True, exist_ok=True)
        with run.claimed():
            require_free(run.path)  # another training may have got here first
            yield run


def require_free(out: Path | None) -> None:
    """Raise unless the folder is absent, is empty, or holds only what a failed start left behind."""
    if out is None or not out.exists():
        return
    run = RunFolder(out)
    if run.config.exists() and run.record.exists():
        raise UserError(
            f"{out} already exists and holds a run. Add --resume to continue it, or choose another --out."
        )
    start_up = {run.log, run.record, run.history, run.holdout, out / LOCK} if (out / LOCK).exists() else set()
    if not out.is_dir() or any(path not in start_up and path.suffix != ".partial" for path in out.iterdir()):
        raise UserError(f"{out} already exists and is not an empty folder. Choose another --out.")


def find_resumable(out: Path | None, name: str) -> RunFolder | None:
    """Return the run in `out`, if there is one. Without `out`, return the newest run of this name."""
    stamped = re.compile(re.escape(name) + STAMP.pattern)
    folders = [out] if out else sorted(path for path in RUNS.glob("*") if stamped.fullmatch(path.name))
    runs = [RunFolder(folder) for folder in folders]
    return next((run for run in reversed(runs) if run.config.exists() and run.record.exists()), None)


def find_weights(path: Path | None) -> Path:
    """Return the weights file that `path` means: a run folder's, the file itself, or the newest run's."""
    if path is None:
        runs = [RunFolder(config.parent) for config in RUNS.glob("**/config.yaml")]
        trained = [run.weights for run in runs if run.weights.exists()]
        if not trained:
            raise UserError(
                f"There is no trained run under {RUNS.absolute()}. Train one, or give a run folder."
            )
        return max(trained, key=lambda weights: weights.stat().st_mtime)
    if not path.exists():
        raise UserError(f"The run {path} does not exist. Give a run folder or a weights file.")
    if path.suffix in (".yaml", ".yml"):
        raise UserError(f"{path} is a config. Give a run folder, or score a results file with --detections.")
    weights = RunFolder(path).weights if path.is_dir() else path
    if not weights.exists():
        raise UserError(
            f"{path} has no {weights.name}. It is not a run folder, or its run has not saved weights yet."
        )
    return weights


def _new_folder(name: str) -> Path:
    stamp = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        folder = RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock that ends with this process, even if forked loader workers outlive it."""
    lock = FileLock(path, blocking=False, preserve_lock_file=True)
    try:
        held = lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Another training is using {path.parent}. Stop it, or choose another --out."
        ) from error
    with held:
        yield


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        raise  # A full disk must stop the run. By default, logging would print a traceback and go on.


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logger = logging.getLogger("frcnn")
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        with suppress(OSError):  # the failed write has been raised already
            handler.close()
