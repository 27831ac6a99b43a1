"""history.npz, the run folder's private record of where its data is and which images it used."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.data.splits.history import UNKNOWN, History
from frcnn.utils.atomic import write_atomically

ARRAYS = ("trained", "validation")
UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


def write_history(path: Path, history: History, run_id: str, private_settings: dict[str, Any]) -> None:
    """Write the history of a run, with the settings that its weights do not hold."""
    fields = history._asdict()
    arrays = {name: fields.pop(name) for name in ARRAYS}
    facts = json.dumps({"run_id": run_id, "settings": private_settings, "history": fields})
    np.savez(content := io.BytesIO(), facts=np.frombuffer(facts.encode(), np.uint8), **arrays)
    write_atomically(path, content.getvalue())


def read_history(path: Path) -> History:
    """Return the history in the file. If the file is missing or damaged, the images are unknown."""
    try:
        with path.open("rb") as stream, np.load(stream) as file:
            fields = json.loads(file["facts"].tobytes())["history"]
            return History(**{name: file[name] for name in ARRAYS}, **fields)
    except UNREADABLE:
        return UNKNOWN


def read_private_settings(path: Path, run_id: str | None) -> dict[str, Any] | None:
    """Return the settings in the file, or None unless the file belongs to the run `run_id`."""
    try:
        with path.open("rb") as stream, np.load(stream) as file:
            facts = json.loads(file["facts"].tobytes())
        return dict(facts["settings"]) if facts["run_id"] == run_id else None
    except UNREADABLE:
        return None
