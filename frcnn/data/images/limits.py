"""The limits on an image's size. They are checked from the file's header, before anything is decoded."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

from frcnn.data.problems import BadFile

MAX_PIXELS = 500_000_000
MAX_IMAGE_BYTES = 2 << 30
ALWAYS_FITS = 50_000_000  # pixels; the free memory is not looked up for a smaller image
BYTES_PER_PIXEL = 6  # the decoded RGB image and one working copy
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

CUT_UP = "Cut the image into smaller ones."
OVER_THE_LIMIT = f"is over the limit of {MAX_PIXELS // 10**6} megapixels"

# Pillow's default limit would refuse real aerial images. Its warning would only repeat our error.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def check_size(height: int, width: int) -> None:
    """Raise `BadFile` if an image of this size is over the limit, or would not fit in the free memory."""
    pixels = height * width
    if pixels > MAX_PIXELS:
        raise TooLarge(OVER_THE_LIMIT)
    if pixels > ALWAYS_FITS and (needed := BYTES_PER_PIXEL * pixels) > (free := _free_memory()):
        raise TooLarge(
            f"has {pixels / 1e6:.0f} megapixels and needs {needed / 1e9:.1f} GB of memory, "
            f"but only {max(free, 0) / 1e9:.1f} GB are free"
        )


def _free_memory() -> int:
    """Return the bytes that this process can still use, within a container's limit and `ulimit -v`."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room.append(limit - used.vms)
        for file in CGROUP_LIMITS:
            with suppress(OSError, ValueError):  # the file is absent, or holds "max"
                room.append(int(Path(file).read_text()) - used.rss)
    return min(room)


class TooLarge(BadFile):
    """An image is past a limit on its size, or does not fit in the machine's free memory."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, CUT_UP)
