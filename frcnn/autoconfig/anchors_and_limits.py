"""Only scripts/compare_matching.py imports this module. Delete it when that script no longer does."""

from frcnn.autoconfig.fitting import _with_anchors_for as with_anchors_for

__all__ = ["with_anchors_for"]
