"""Faster R-CNN training. docs/architecture.md is the map of this package."""
