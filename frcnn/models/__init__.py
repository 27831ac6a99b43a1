"""The detectors: their networks, their losses, and how they are built from a config."""
