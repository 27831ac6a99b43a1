"""What a model or its anchors lose and why, and the settings that follow from the data."""
