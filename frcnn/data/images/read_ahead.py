"""Decoding the next images in threads, while the network works on the current ones."""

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
    """Yield for each item, in order, a function that returns `read(item)` or raises its error.

    Each thread reads up to two items in advance. With `threads=0`, nothing is read in advance.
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
    """Return whether the records' images may be decoded at the same time.

    A user's own dataset object may not be thread-safe, and several huge images would fill the memory.
    """
    return all(each.path and each.height * each.width <= MAX_THREADED_PIXELS for each in records)
