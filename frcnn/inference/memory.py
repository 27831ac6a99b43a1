"""Running out of memory on an image, as a message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from frcnn.errors import UserError

# PyTorch and OpenCV have no class for it on a CPU, and an error loses its class on the way from a worker.
OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|Insufficient memory|MemoryError|bad_alloc"
    r"|shared memory|killed by signal: (Killed|Bus error)|exited unexpectedly"
)


@contextmanager
def within_memory(image: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, cv2.error) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        raise UserError(
            f"There is not enough memory for {image}. Cut it into smaller files. If it is the network that "
            "does not fit, set input.tile=800, or lower input.short_side or eval.batch_size."
        ) from error
