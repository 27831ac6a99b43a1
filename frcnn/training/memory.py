"""Running out of a GPU's memory, and getting it back."""

import gc
from operator import itemgetter

import torch

from frcnn.structures.batch import Batch


def is_out_of_memory(error: BaseException) -> bool:
    """Apple's GPUs, cuDNN and cuBLAS report it as a plain `RuntimeError`."""
    words = ("out of memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)  # which decide whether CUDA graphs are used
    elif device.type == "mps":
        gc.collect()
        torch.mps.empty_cache()


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Into equal micro-batches."""
    if parts == 1:
        return [batch]
    size = len(batch.images) // parts
    return [batch.map(itemgetter(slice(first, first + size))) for first in range(0, len(batch.images), size)]
