"""Faster R-CNN training. docs/python.md describes these functions, and docs/architecture.md the package."""

from typing import TYPE_CHECKING

from frcnn import api
from frcnn.api import check, dataset, evaluate, load, train
from frcnn.data.samples import Data, Sample
from frcnn.models.parts import Parts
from frcnn.utils.callable_package import callable_package
from frcnn.utils.errors import UserError
from frcnn.utils.version import __version__

# Each of these four names is both a public function and a subpackage.
if TYPE_CHECKING:
    from frcnn.api import anchors, explain, export, predict
else:
    anchors = callable_package("frcnn.anchors", api.anchors)
    explain = callable_package("frcnn.explain", api.explain)
    export = callable_package("frcnn.export", api.export)
    predict = callable_package("frcnn.predict", api.predict)

__all__ = [
    "Data",
    "Parts",
    "Sample",
    "UserError",
    "__version__",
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
