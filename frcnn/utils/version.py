"""The version number of frcnn, which `frcnn --version` prints and each run records in run.json."""

__version__ = "0.3.0"
