"""Telling the user what to do when memory runs out during inference."""

from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.utils.errors import UserError
from frcnn.utils.memory import is_loader_failure, is_out_of_memory


@contextmanager
def within_memory(image: str) -> Iterator[None]:
    """Raise a `UserError` about `image` if memory runs out inside the `with` block."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or is_loader_failure(error)):
            raise
        raise UserError(
            f"There is not enough memory for {image}. If the image is very large, cut it into smaller files. "
            "Otherwise set input.tile=800, or lower input.short_side or eval.batch_size."
        ) from error
