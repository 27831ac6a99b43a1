"""Checking and repairing the labels that the format readers return, to make records of them."""
