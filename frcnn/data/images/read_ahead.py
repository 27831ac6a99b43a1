"""Decoding the next images in threads, while the network works on these."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from frcnn.data.records import Record

MAX_THREADED_PIXELS = 30_000_000
Item = TypeVar("Item")
Value = TypeVar("Value")


def read_ahead(
    read: Callable[[Item], Value], items: Iterable[Item], threads: int
) -> Generator[Callable[[], Value], None, None]:
    """For each item in order, a function that returns `read(item)` or raises its error.

    Two items for each thread are read early. With no threads, nothing is.
    """
    if not threads:
        yield from (partial(read, item) for item in items)
        return
    started: deque[Callable[[], Value]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(read, item).result)
            if len(started) > 2 * threads:
                yield started.popleft()
        while started:
            yield started.popleft()


def may_decode_in_threads(records: Iterable[Record]) -> bool:
    """A user's own dataset object need not be thread-safe, and several huge images would fill the memory."""
    return all(each.path and each.height * each.width <= MAX_THREADED_PIXELS for each in records)
