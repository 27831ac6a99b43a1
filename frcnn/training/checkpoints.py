"""Writes and reads checkpoints, which hold everything that is needed to resume a run."""

import io
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def save_checkpoint(folder: Path, state: dict[str, Any], keep: int) -> None:
    """Write a checkpoint atomically, and delete all but the newest `keep` checkpoints."""
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    write_atomically(folder / f"step-{state['steps_done']:09}.pt", buffer.getvalue())
    for old in checkpoint_files(folder)[:-keep]:
        old.unlink()


def checkpoint_files(folder: Path) -> list[Path]:
    """Return the checkpoints in the folder, oldest first."""
    return sorted(folder.glob("step-*.pt"))


def load_newest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """Return the newest undamaged checkpoint, or None. Damaged ones are renamed to end in `.damaged`."""
    for path in reversed(checkpoint_files(folder)):
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(member)
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["format_version"]
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError):
            log.warning("The checkpoint %s is damaged. Falling back to the one before it.", path)
            path.replace(path.with_suffix(".damaged"))
            continue
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}. Upgrade frcnn to resume from it.")
        return state
    return None
