"""The anchor audit of `frcnn anchors`, with its tables and plots."""
