"""Scoring detections against annotations."""
