"""Reading a camera or a live stream, which delivers frames whether or not the detector is ready for them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial

import cv2
import numpy as np

from frcnn.predict.video import DEFAULT_RATE, Frame, Picture, VideoReader
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent

log = logging.getLogger(__name__)
PAUSE = 0.5  # in seconds, between attempts to reopen a source, and between checks for Ctrl-C


class Camera:
    """A camera of this machine, with the attributes of a `VideoReader`.

    OpenCV reads it, because FFmpeg cannot find a camera by its number on every system.
    """

    is_live, is_segmented, pixel_aspect = True, False, Fraction(1)

    def __init__(self, number: int) -> None:
        self.name = f"camera {number}"
        level = cv2.utils.logging.setLogLevel(0)  # OpenCV would print a line for each driver that it tries
        try:
            self._capture = cv2.VideoCapture(number)
            has_frame, self._first = self._capture.read()
        finally:
            cv2.utils.logging.setLogLevel(level)
        if not has_frame:
            self.close()
            raise UserError(
                f"There is no file or folder called {number}, and {self.name} cannot be opened. Check that "
                "the camera is connected, that this program may use it, and that no other program does."
            )
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if rate > 0 else DEFAULT_RATE
        self.frame_pixels = self._first.size // 3

    def pictures(self) -> Iterator[Picture]:
        has_frame, pixels = True, self._first
        while has_frame:
            yield Picture(0, partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB))
            has_frame, pixels = self._capture.read()

    def close(self) -> None:
        self._capture.release()


Source = VideoReader | Camera


class LiveVideo:
    """The frames of a live source, with the interface of a `VideoReader`. Close it after use.

    A thread reads the source all the time, and keeps only the newest frame. So a slow detector skips frames
    instead of falling behind. The thread also reopens the source when it breaks.

    Attributes:
        started: The Unix time at which the first frame arrived.
    """

    is_live, length = True, 0

    def __init__(self, source: Source, reopen: Callable[[], Source], reconnect_seconds: float) -> None:
        self.name, self.rate = source.name, source.rate
        self.frame_pixels, self.pixel_aspect = source.frame_pixels, source.pixel_aspect
        self.started, self._clock_start = time.time(), time.monotonic()
        self._reopen, self._reconnect_seconds = reopen, reconnect_seconds
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._newest: tuple[int, float, Callable[[], np.ndarray]] | None = None  # its number, time and pixels
        self._received = self._used = 0
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read_until_closed, args=[source], daemon=True)
        self._thread.start()

    def frames(self, stride: int = 1, progress: Progress = silent) -> Iterator[Frame]:
        """Yield the newest frame each time, once it is at least `stride` frames after the previous one.

        `progress` is called while no frame arrives, so that it can stop the wait.

        Raises:
            UserError: The source broke, and could not be reopened in time.
        """
        wanted = 0
        while True:
            with self._changed:
                if self._received <= wanted and not self._error:
                    self._changed.wait(PAUSE)
                newest, error = self._newest, self._error
            if newest and newest[0] >= wanted:
                number, seconds, pixels = newest
                wanted, self._used = number + stride, self._used + 1
                yield Frame(number, seconds, pixels())
            elif error:
                raise error
            elif newest:
                progress(self.name, self._received, 0)

    def require_whole(self) -> None:
        """Do nothing, because a live source has no end that could be missing."""

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * PAUSE)  # a thread that waits for a silent source ends at that source's timeout
        log.info(
            "Frames that arrived from %s: %d, of which %d were used.", self.name, self._received, self._used
        )

    def _read_until_closed(self, first: Source) -> None:
        source: Source | None = first
        try:
            while source:
                with closing(source):
                    self._read(source)
                source = self._reopened()
        except Exception as error:  # `frames` raises it in the caller's thread
            with self._changed:
                self._error = error
                self._changed.notify()

    def _read(self, source: Source) -> None:
        opened = time.monotonic()
        for picture in source.pictures():
            # A segment holds seconds of video. It is played at its own speed, or most of it would be dropped.
            if self._closed.wait(opened + picture.time - time.monotonic() if source.is_segmented else 0):
                return
            with self._changed:
                self._newest = self._received, time.monotonic() - self._clock_start, picture.pixels
                self._received += 1
                self._changed.notify()

    def _reopened(self) -> Source | None:
        """Return the source opened again, or None if the video was closed first."""
        deadline = time.monotonic() + self._reconnect_seconds
        if self._reconnect_seconds and not self._closed.is_set():
            log.warning("The frames from %s stopped. Trying to reopen it.", self.name)
        while time.monotonic() < deadline:
            if self._closed.wait(PAUSE):
                return None
            with suppress(UserError):
                source = self._reopen()
                log.info("Reopened %s.", self.name)
                return source
        raise UserError(
            f"The frames from {self.name} stopped, and did not return within {self._reconnect_seconds:g} "
            "seconds. Check the source, or wait longer with --reconnect."
        )


Video = VideoReader | LiveVideo
