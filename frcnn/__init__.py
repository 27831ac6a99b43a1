"""Faster R-CNN training. docs/architecture.md is the map of this package.

The two functions here import PyTorch only when they are called, so that `frcnn --help` is quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.errors import UserError

if TYPE_CHECKING:
    from frcnn.inference.predictor import Predictor

__all__ = ["UserError", "load", "train"]


def load(run: str | Path, *overrides: str) -> "Predictor":
    """Open a run folder or weights file, to call on images. Overrides are `key=value`, as in a shell."""
    from frcnn.inference.opening import open_weights
    from frcnn.inference.predictor import Predictor

    return Predictor(open_weights(Path(run).expanduser(), overrides))


def train(config: str | Path, *overrides: str, out: str | Path | None = None, resume: bool = False) -> Path:
    """Train from a config file or a shipped config's name, and return the run folder."""
    from frcnn.config import load_config
    from frcnn.training import loop

    folder = None if out is None else Path(out).expanduser()
    return loop.train(load_config(config, overrides), folder, Path(config).stem, resume=resume).path
