"""Running out of memory on an image, as a message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.utils.errors import UserError

# PyTorch, OpenCV and the ONNX runtimes have no class for it on a CPU.
OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|Insufficient memory|MemoryError|bad_alloc"
    r"|Failed to allocate|shared memory|killed by signal: (Killed|Bus error)|exited unexpectedly"
)


@contextmanager
def within_memory(image: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (
            isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))
        ):
            raise
        raise UserError(
            f"There is not enough memory for {image}. Cut it into smaller files. If it is the network that "
            "does not fit, set input.tile=800, or lower input.short_side or eval.batch_size."
        ) from error
