"""Using a model on new images, videos and streams: drawings, tracks, counts, pre-labels, and a ranking."""
