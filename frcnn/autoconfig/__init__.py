"""Choosing the input size, the model, the schedule and the limits from the data and the machine."""
