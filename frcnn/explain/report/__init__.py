"""Presenting the findings of `frcnn explain` as an HTML page and as text."""
