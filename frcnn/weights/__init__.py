"""Weights on disk: our own file, its migrations, torchvision's, and fine-tuning from either."""
