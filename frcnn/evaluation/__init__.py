"""Scoring detections against labels, and reading and writing result files."""
