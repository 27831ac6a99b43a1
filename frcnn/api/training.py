"""Training."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.common import AnyPath, Figures, as_path, json_writer, optional_path
from frcnn.config import Config, ConfigSource, load_config, override_config
from frcnn.config.loading import Layer, from_layers
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import STAMP, RunFolder, find_weights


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
    """Train from a config file, a shipped config's name, a dict or a dataset. Returns the run folder.

    Given a run folder, it trains that run's weights on in a new run or, with `resume`, resumes it.
    """
    started = time.monotonic()
    settings, folder, name = _settings(config, overrides, optional_path(out), resume)
    if data is not None and settings.stated().get("data", {}).get("root"):
        raise UserError("Both a dataset's path and data= were given. Leave one of them out.")

    from frcnn.training import loop

    return loop.train(
        settings, folder, name, progress, resume, callbacks, data, transform, parts, started
    ).path


def plan(
    config: ConfigSource, *overrides: str, json: AnyPath | None = None, progress: Progress = silent
) -> Figures:
    """What `train` would choose and why, with the time and memory to expect. No run is written."""
    started = time.monotonic()
    settings, _, _ = _settings(config, overrides, None, resume=False)
    write_json = json_writer(json if os.environ.get("RANK", "0") == "0" else None, Outputs("train"))

    from frcnn.training import loop

    figures = loop.plan(settings, progress, started)
    write_json(figures)
    return figures


def _settings(
    source: ConfigSource, overrides: Sequence[str], out: Path | None, resume: bool
) -> tuple[Config, Path | None, str]:
    """The config, the run's folder if it is known, and the name for a new one."""
    if isinstance(source, Mapping):
        return load_config(source, overrides), out, "run"
    if isinstance(source, Data):
        raise UserError("Pass your own data by name, as in frcnn.train(data=data).")
    path = as_path(source)
    run = RunFolder(path if path.is_dir() else path.parent)
    name = path.resolve().name if path.is_dir() else path.stem
    if path not in (run.path, run.config) or not (run.record.exists() and run.config.exists()):
        return load_config(source, overrides), out, name
    if resume and (out is None or out.resolve() == run.path.resolve()):
        return load_config(run.config, overrides), run.path, name
    if path == run.config:
        return load_config(path, overrides), out, name
    return _continued(run, overrides), out, STAMP.sub("", name)


def _continued(run: RunFolder, overrides: Sequence[str]) -> Config:
    """The run's settings from its weights on, for as long again unless told, and in another order."""
    if not run.metrics.exists():
        raise UserError(
            f"{run.path} is a run that has not finished. Add --resume to go on with it, or start a new run "
            f"from its weights with train.init_from={run.path}"
        )
    before = load_config(run.config)
    settings = before.model_dump(mode="json")
    settings["seed"] += 1
    settings["train"] |= {"minutes": None, "replans": []}
    settings["eval"] |= {"every": None}
    if any(word.partition("=")[0].strip() == "data.root" for word in overrides):
        settings["input"]["pixel_range"] = None  # which belongs to the data
    start = {"train": {"init_from": str(find_weights(run.path))}}
    return override_config(
        from_layers([Layer(settings, False), Layer(start, True)], str(run.config)), overrides
    )
