"""The public functions, which the commands call too. docs/python.md describes them.

`overrides` are `key=value`, as in a shell. A `run` is a run folder, a weights file, or None for the newest
under runs/. PyTorch is imported only once a function is called, so that `frcnn --help` is quick.
"""

from frcnn.api.data import anchors, check, dataset
from frcnn.api.explaining import explain
from frcnn.api.exporting import export
from frcnn.api.predicting import load, predict
from frcnn.api.scoring import evaluate
from frcnn.api.training import train

__all__ = ["anchors", "check", "dataset", "evaluate", "explain", "export", "load", "predict", "train"]
