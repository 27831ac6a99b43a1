"""The public functions. The commands call them, and docs/python.md describes them.

`overrides` are `key=value` strings, as on the command line. A `run` is a run folder, a weights file, or None
for the newest run under runs/. PyTorch is imported only when a function is called, so that `frcnn --help` is
quick.
"""

from frcnn.api.data import anchors, check, dataset
from frcnn.api.explaining import explain
from frcnn.api.exporting import export
from frcnn.api.predicting import load, predict
from frcnn.api.scoring import evaluate
from frcnn.api.training import train

__all__ = ["anchors", "check", "dataset", "evaluate", "explain", "export", "load", "predict", "train"]
