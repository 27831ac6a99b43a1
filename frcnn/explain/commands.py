"""The commands that the report prints for the user to copy."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config import as_overrides
from frcnn.explain.subject import Changes
from frcnn.utils.shell import command_line
from frcnn.weights.run_folder import RunFolder


class Commands(NamedTuple):
    """Writes commands for the explained weights. They repeat the user's overrides where those apply."""

    run: RunFolder
    weights: Path
    overrides: Sequence[str]

    def evaluate(self, changes: Changes) -> str:
        """Return the command that scores the same images with the changed settings."""
        return command_line(["frcnn", "eval", self._model, *_with_changes(self.overrides, changes)])

    def predict(self, changes: Changes, *options: object, images: str = "IMAGES") -> str:
        """Return the command that detects objects in new images with the changed settings."""
        kept = [word for word in self.overrides if not _key(word).startswith(("data.", "eval."))]
        return command_line(
            ["frcnn", "predict", self._model, images, *_with_changes(kept, changes), *options]
        )

    def train(self, changes: Changes) -> str:
        """Return the command for a new run that starts from the weights, on the explained dataset."""
        is_finished = self.run.metrics.exists() and self.run.record.exists()
        source = self.run.path if is_finished else self.run.config if self.run.config.exists() else "custom"
        start = {} if is_finished and self.weights == self.run.weights else {"train.init_from": self.weights}
        # Without another `data.root`, an override such as `data.val=test` was meant only for scoring.
        data = [word for word in self.overrides if _key(word).startswith("data.")]
        kept = data if "data.root" in map(_key, data) else []
        return command_line(["frcnn", "train", source, *_with_changes(kept, start | changes)])

    @property
    def _model(self) -> Path:
        return self.run.path if self.weights == self.run.weights else self.weights


def _with_changes(overrides: Sequence[str], changes: Changes) -> list[str]:
    return [*(word for word in overrides if _key(word) not in changes), *as_overrides(changes)]


def _key(override: str) -> str:
    return override.partition("=")[0].strip()
