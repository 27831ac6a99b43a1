"""What happens around the training steps. frcnn's own callbacks and the user's get the same events."""
