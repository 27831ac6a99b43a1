"""Reads and writes weights and run folders, migrates old ones, and starts a model from earlier weights."""
