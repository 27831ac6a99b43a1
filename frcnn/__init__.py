"""Faster R-CNN training. docs/python.md describes these functions, and docs/architecture.md the package."""

from importlib import import_module

# Python binds a subpackage to its name when it is first imported. So the two that share a function's name
# are imported before the functions are, and never replace them.
import_module("frcnn.anchors")
import_module("frcnn.export")

from frcnn.api import anchors, check, dataset, evaluate, explain, export, load, predict, train  # noqa: E402
from frcnn.data.samples import Data, Sample  # noqa: E402
from frcnn.errors import UserError  # noqa: E402
from frcnn.models.parts import Parts  # noqa: E402

__all__ = [
    "Data",
    "Parts",
    "Sample",
    "UserError",
    "anchors",
    "check",
    "dataset",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "train",
]
