"""The folder that a training writes and the other commands read."""

import json
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Self

from frcnn.config import Config
from frcnn.errors import UserError

RUNS = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def holdout(self) -> Path:
        return self.path / "holdout.json"

    def held_out_ids(self) -> set[str]:
        return set(json.loads(self.holdout.read_bytes())) if self.holdout.exists() else set()

    @classmethod
    def create(cls, out: Path | None, name: str) -> Self:
        """Take `out`, or a new folder under `runs/`. Creating the log first settles a race for it."""
        stamp = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        for attempt in count(1):
            run = cls(out or RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}"))
            require_free(out)
            run.path.mkdir(parents=True, exist_ok=True)
            try:
                run.log.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        return run


def require_free(out: Path | None) -> None:
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder. Choose another --out.")


def find_weights(path: Path | None) -> Path:
    """The weights of a run folder, a weights file itself or, given None, the newest run's under `runs/`."""
    if path is None:
        runs = [RunFolder(config.parent) for config in RUNS.glob("**/config.yaml")]
        trained = [run.weights for run in runs if run.weights.exists()]
        if not trained:
            raise UserError(
                f"There is no trained run under {RUNS.absolute()}. Train one, or name a run folder."
            )
        return max(trained, key=lambda weights: weights.stat().st_mtime)
    if not path.exists():
        raise UserError(f"The run {path} does not exist.")
    if path.suffix in (".yaml", ".yml"):
        raise UserError(f"{path} is a config. Name a run folder, or score a results file with --detections.")
    weights = RunFolder(path).weights if path.is_dir() else path
    if not weights.exists():
        raise UserError(f"{path} has no {weights.name}: it is no run folder, or its run has saved none yet.")
    return weights


def report_folder(out: Path | None, command: str, config: Config) -> Path:
    """Where a command that reads only a dataset puts its pictures."""
    folder = out or RUNS / command / (config.data.root or Path()).resolve().name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
