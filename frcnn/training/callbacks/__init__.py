"""Logging, saving and checks around the training steps. A user's callbacks get the same events as these."""
