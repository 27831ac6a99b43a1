"""Reading and writing video, one RGB frame at a time. Frames need not be evenly spaced."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
MAX_RATE = 480  # frames per second; a file that states more is usually stating its clock's resolution
MAX_TICKS, MAX_SIDE = 65535, 8191  # the finest clock, per second, and the largest side that the codec has
MATROSKA, MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def _for_opencv(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError as error:  # on which OpenCV would crash
        raise UserError(f"{path}: a video's path must be UTF-8. Rename it.") from error


class VideoReader:
    def __init__(self, path: Path) -> None:
        self.path, self.capture = path, cv2.VideoCapture(_for_opencv(path), cv2.CAP_FFMPEG)
        self.length = max(0, int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # an estimate in some formats
        rate = self.capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if rate > 0 else 25.0
        self.pixels = int(
            self.capture.get(cv2.CAP_PROP_FRAME_WIDTH) * self.capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        )
        self.times: list[float] = []  # in seconds, of the frames read so far

    def frames(self) -> Iterator[np.ndarray]:
        time, duration = -1 / self.rate, self.length / self.rate
        while (frame := self.capture.read()[1]) is not None:
            stamp = self.capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            time = stamp if time < stamp < (duration or math.inf) + 1 else time + 1 / self.rate
            self.times.append(time)
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)

    def require_whole(self) -> None:
        """After the last frame. Raises if there was none, or many are lost."""
        frames, time, duration = len(self.times), max(self.times, default=0), self.length / self.rate
        if not frames:
            raise UserError(f"{self.path}: unreadable video (missing, damaged or not a video).")
        if frames < 0.9 * self.length - 1 and time < 0.9 * duration:
            if _lacks_frames(self.path):
                raise UserError(
                    f"{self.path} is damaged or cut short: only {time:.1f} of its {duration:.1f} seconds "
                    "could be read."
                )
            log.info("%s lasts %.1f seconds, and its last frame is at %.1f.", self.path, duration, time)

    def writer(self, path: Path) -> "VideoWriter":
        """For a video like this one, whose pixels may not be square."""
        wide, high = (
            max(1, int(self.capture.get(key))) for key in (cv2.CAP_PROP_SAR_NUM, cv2.CAP_PROP_SAR_DEN)
        )
        is_turned = self.capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180
        return VideoWriter(path, self.rate, Fraction(high, wide) if is_turned else Fraction(wide, high))

    def close(self) -> None:
        self.capture.release()


def _lacks_frames(path: Path) -> bool:
    """Of a video whose frames end early. A stated duration may be the sound's, and so proves nothing."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(MATROSKA):  # also WebM; it states its size, in as many bytes as its first bit tells
        field = head.partition(MATROSKA_SEGMENT)[2]
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        return path.stat().st_size < int.from_bytes(field[:width]) & unknown < unknown
    is_mp4 = head[4:8] == b"ftyp" and b"mvex" not in head  # also MOV; a fragmented one has no count
    return is_mp4 or head.startswith(b"RIFF")  # these and AVI count their frames


class VideoWriter:
    """MPEG-4 at the first frame's size, with each frame at its own time."""

    def __init__(self, path: Path, rate: float, pixel_aspect: Fraction = Fraction(1)) -> None:
        self.path, self.pixel_aspect = path, pixel_aspect
        self.rate = Fraction(rate if rate <= MAX_RATE else 60).limit_denominator(1001)
        # A frame lasts a whole number of ticks, where the clock allows.
        self.time_base = Fraction(1, MAX_TICKS - MAX_TICKS % self.rate.numerator or 60000)
        self.file: Any = None
        self.period = max(1, round(1 / self.rate / self.time_base))  # in ticks, between the last two frames
        self.tick = -self.period

    def write(self, time: float, frame: np.ndarray) -> None:
        with _encoding() as av:
            if self.file is None:
                self._open(av, *frame.shape[:2])
                self.start = time
            picture = av.VideoFrame.from_ndarray(frame, "rgb24")
            self.period = max(1, round((time - self.start) / self.time_base) - self.tick)
            picture.pts = self.tick = self.tick + self.period
            picture.time_base = self.time_base
            self._mux(picture)

    def close(self) -> None:
        if self.file is not None:
            with _encoding(), self.file:
                self._mux(None)

    def _open(self, av: Any, height: int, width: int) -> None:
        if max(height, width) > MAX_SIDE:
            raise UserError(f"It is {width}×{height}, and a video can be drawn up to {MAX_SIDE} px a side.")
        self.file = av.open(str(self.path.absolute()), "w", "mp4")
        quality = {"qmin": "3", "qmax": "3"}
        self.stream = self.file.add_stream("mpeg4", self.rate, quality, width=width, height=height)
        self.stream.time_base = self.stream.codec_context.time_base = self.time_base
        self.stream.codec_context.sample_aspect_ratio = self.pixel_aspect

    def _mux(self, picture: Any) -> None:
        for packet in self.stream.encode(picture):
            packet.duration = self.period  # which counts for the last frame alone
            self.file.mux(packet)


@contextmanager
def _encoding() -> Iterator[Any]:
    """Gives PyAV, which only a video needs."""
    import av

    try:
        yield av
    except (av.FFmpegError, OverflowError) as error:
        raise UserError(
            f"Its drawing cannot be written ({error}). Check its timestamps and the disk."
        ) from error
