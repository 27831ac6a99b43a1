"""The version of frcnn, in a module that every layer may import."""

__version__ = "0.3.0"
