"""Plumbing that every layer uses: writing files, progress, errors, tables and devices."""
