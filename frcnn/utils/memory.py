"""Recognising that memory has run out, and managing the memory of a GPU."""

import gc
import platform
import re

import torch

from frcnn.utils.errors import UserError

# Most libraries have no exception class for this, so their messages are matched.
_OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "out of memory",  # CUDA, Triton and Apple's GPU
            "_ALLOC(ATION)?_FAILED",  # cuBLAS and cuDNN 8; cuDNN 9
            # PyTorch, when none of cuDNN's kernels for a convolution could get its workspace:
            "unable to find (an engine|a valid cuDNN algorithm)",
            "allocate memory|not enough memory",  # PyTorch on a CPU: Linux and macOS; Windows
            "insufficient memory|failed to allocate|bad_alloc",  # OpenCV, ONNX Runtime and OpenVINO
            "MemoryError",  # the traceback that a loader worker sends
        ]
    ),
    re.IGNORECASE,
)
_LOADER_FAILURE = re.compile(r"DataLoader worker \(pid|shared memory")
USABLE_SHARE = 0.95  # of the free memory under Windows; CUDA's libraries and the desktop need the rest


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means that the memory of the host or of a GPU has run out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return not isinstance(error, UserError) and bool(_OUT_OF_MEMORY.search(str(error)))


def is_loader_failure(error: BaseException) -> bool:
    """Return whether a loader worker died or could not hand over a batch. Usually, memory ran out."""
    return not isinstance(error, UserError) and bool(_LOADER_FAILURE.search(str(error)))


def release_memory(device: torch.device) -> None:
    """Return the memory that PyTorch has cached to the GPU, and restart the measurement of its peak."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "mps":
        gc.collect()
        torch.mps.empty_cache()


def available_gpu_memory(device: torch.device) -> int:
    """Return the bytes that this process can use on a CUDA GPU, including those that it holds already."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device)


def forbid_spilling(device: torch.device) -> None:
    """Under Windows and WSL, make PyTorch raise an error when the memory of a CUDA GPU is full.

    NVIDIA's driver there would continue in system memory, and training would become many times slower with no
    message. After an error, the trainer can split the batch. A lower limit that the caller has set is kept.
    """
    on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    if device.type == "cuda" and on_windows:
        _, total = torch.cuda.mem_get_info(device)
        share = USABLE_SHARE * available_gpu_memory(device) / total
        limit = min(share, torch.cuda.get_per_process_memory_fraction(device))
        torch.cuda.set_per_process_memory_fraction(limit, device)
