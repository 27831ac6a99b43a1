"""The public functions that train a model and plan a training."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.common import AnyPath, Figures, as_path, json_writer, optional_path
from frcnn.config import Config, ConfigSource, flatten, load_config, override_config
from frcnn.config.layers import Layer, from_layers, parse_overrides
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.garbage import collector_paused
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
    """Train a detector, score it, and return the path of its run folder.

    Args:
        config: A dataset's path, a YAML file, a shipped config's name or a dict of settings. Given a finished
            run's folder, a new run continues from that run's weights.
        *overrides: Settings such as `"train.epochs=9"`, and the paths of more datasets.
        out: The run folder. The default is a new folder under `runs/`.
        resume: Continue the run in `out` or `config` if there is one, or else the newest of this config.
        data: Your own samples, instead of `data.root`.
        transform: A function from a `Sample` to a `Sample`, which is applied to each training image.
        parts: Your own backbone, head, losses or stages.
        callbacks: Objects with any of the methods `on_step`, `on_validation` and `on_end`.
        progress: A function that is told how far the work has come.

    Example:
        run = frcnn.train("datasets/helmets", "train.minutes=10")
    """
    started = time.monotonic()
    settings, folder, name = _settings(config, overrides, optional_path(out), resume)
    if data is not None and settings.stated().get("data", {}).get("root"):
        raise UserError("Both a dataset's path and data= were given. Leave one of them out.")

    with collector_paused():  # This import loads PyTorch.
        from frcnn.training import loop

    return loop.train(
        settings, folder, name, progress, resume, callbacks, data, transform, parts, started
    ).path


def plan(
    config: ConfigSource, *overrides: str, json: AnyPath | None = None, progress: Progress = silent
) -> Figures:
    """Return the settings that `train` would choose, with their reasons and the time and memory to expect.

    Args:
        config: As for `train`.
        *overrides: As for `train`.
        json: A file to write the result to as well. No run folder is written.
        progress: A function that is told how far the work has come.

    Example:
        minutes = plan("datasets/helmets")["minutes"]
    """
    started = time.monotonic()
    settings, _, _ = _settings(config, overrides, None, resume=False)
    write_json = json_writer(json if os.environ.get("RANK", "0") == "0" else None, Outputs("train"))

    with collector_paused():  # This import loads PyTorch.
        from frcnn.training import loop

    figures = loop.plan(settings, progress, started)
    write_json(figures)
    return figures


def _settings(
    source: ConfigSource, overrides: Sequence[str], out: Path | None, resume: bool
) -> tuple[Config, Path | None, str]:
    """Return the config, the run folder if it is known, and the name to give to a new folder."""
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
        return _resumed(run, overrides), run.path, name
    if path == run.config:
        return load_config(path, overrides), out, name
    return _continued(run, overrides), out, STAMP.sub("", name)


def _resumed(run: RunFolder, overrides: Sequence[str]) -> Config:
    """Return the run's own config in today's format, with the overrides."""
    from frcnn.weights.migrations import read_record, read_run_config

    return override_config(read_run_config(run, read_record(run)["first_version"]), overrides)


def _continued(run: RunFolder, overrides: Sequence[str]) -> Config:
    """Return the config of a new run that continues a finished run, with its settings and the next seed."""
    if not run.metrics.exists():
        raise UserError(
            f"{run.path} is a run that has not finished. Add --resume to continue it, or start a new run "
            f"from its weights with train.init_from={run.path}"
        )

    from frcnn.weights.migrations import read_run_config

    settings = read_run_config(run).model_dump(mode="json")
    settings["seed"] += 1
    settings["train"] |= {"minutes": None, "replans": []}
    settings["eval"] |= {"every": None}
    changes = parse_overrides(overrides)
    if "data.root" in flatten(changes):
        settings["input"]["pixel_range"] = None  # It is fitted to the new data.
    start = {"train": {"init_from": str(find_weights(run.path))}}
    return from_layers([Layer(settings, False), Layer(start, True), Layer(changes, True)], str(run.config))
