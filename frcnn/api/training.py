"""Training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.common import AnyPath, as_path, optional_path
from frcnn.config import ConfigSource, load_config
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts
from frcnn.progress import Progress, silent
from frcnn.run_folder import RunFolder


def train(
    config: ConfigSource = "custom",
    *overrides: str,
    out: AnyPath | None = None,
    resume: bool = False,
    data: Data | None = None,
    transform: Transform | None = None,
    parts: Parts | None = None,
    callbacks: Sequence[object] = (),
    progress: Progress = silent,
) -> Path:
    """Train from a config file, a shipped config's name, a dict or a dataset. Returns the run folder."""
    settings, folder, name = load_config(config, overrides), optional_path(out), "run"
    if not isinstance(config, Mapping):
        path = as_path(config)
        name, home = path.resolve().name if path.is_dir() else path.stem, RunFolder(path.parent)
        if resume and folder is None and path == home.config and home.record.exists():
            folder = home.path

    from frcnn.training import loop

    return loop.train(settings, folder, name, progress, resume, callbacks, data, transform, parts).path
