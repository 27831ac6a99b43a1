"""Choosing the training and validation images, and keeping copies of one image out of both."""
