"""Chooses the training and validation images, and keeps copies of one image from being in both."""
