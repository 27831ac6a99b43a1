"""Using a model on new images and videos: drawings, pre-labels, and a ranking of what to label next."""
