"""Using a model on new images and videos: drawings, pre-labels, and which images to label next."""
