"""Anchors: the grid that the network predicts from."""
