"""Ctrl-C and SIGTERM, postponed until a long task can stop without losing its work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0  # the number of the first signal that arrived, or 0 while none has


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Record SIGTERM and Ctrl-C in a `StopRequest`, which the caller checks when it can stop safely.

    A second Ctrl-C raises `KeyboardInterrupt` at once. Only the main thread receives signals, so in any other
    thread the request stays empty.
    """
    request = StopRequest()

    def record(number: int, frame: object) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, record) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
