"""Anchors: generating their grid, measuring how well they cover a dataset, and fitting them to it."""
