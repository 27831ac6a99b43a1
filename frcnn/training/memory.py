"""The old place of these functions."""

from frcnn.utils.memory import is_out_of_memory, release_memory

__all__ = ["is_out_of_memory", "release_memory"]
