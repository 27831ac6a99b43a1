"""Reading and writing video with PyAV, one RGB frame at a time. Frames need not be evenly spaced in time."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
DEFAULT_RATE = 25.0  # frames per second, for a file that states no rate
MAX_RATE = 480  # a file that states a higher rate is usually stating the resolution of its clock
MAX_TICKS_PER_SECOND, MAX_SIDE = 65535, 8191  # limits of the MPEG-4 codec
MIN_READ_SHARE = 0.9  # a video that ends before this share of its stated duration counts as cut short
# FFmpeg only estimates the duration of formats with these flags, such as MPEG-TS and raw H.264.
NO_STATED_DURATION = (av.format.Flags.ts_discont | av.format.Flags.no_timestamps).value


class Frame(NamedTuple):
    time: float  # in seconds after the first frame
    pixels: np.ndarray  # [H, W, 3] uint8 RGB, upright


def holds_video(path: Path) -> bool:
    """Return whether a file holds a video. Images and text do not count, although FFmpeg opens them."""
    with suppress(av.FFmpegError), _open(path) as container:
        name = container.format.name
        return bool(container.streams.video) and not name.endswith(("_pipe", "image2", "tty"))
    return False


class VideoReader:
    """The frames of a video file. Close it after use.

    Attributes:
        rate: The usual number of frames per second.
        length: The number of frames. It is an estimate in some formats, and 0 if it is unknown.
        frame_pixels: The number of pixels in a frame.
        pixel_aspect: The width of one pixel divided by its height, in the upright frame.

    Raises:
        UserError: The file has no frame that can be decoded.
    """

    def __init__(self, path: Path) -> None:
        unreadable = UserError(
            f"{path} is missing, damaged or not a video. Check that it plays, or remove it."
        )
        try:
            self._container = _open(path)
        except av.FFmpegError as error:
            raise unreadable from error
        self.path, self._stream = path, self._container.streams.best("video")
        self._data_end = 0.0  # the time at which the last packet of any stream ends, in seconds
        self._bad_packets, self._read_failed = 0, False
        decoded = self._decode()
        if self._stream is None or (first := next(decoded, None)) is None:
            self.close()
            raise unreadable
        self._decoded = chain([first], decoded)

        self.rate = float(self._stream.guessed_rate or self._stream.average_rate or DEFAULT_RATE)
        self._duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg shortens the duration of an AVI that was cut off
            self._duration = self._stream.frames * float(self._stream.time_base)
        self.length = self._stream.frames or round(self._duration * self.rate)
        self.frame_pixels = first.width * first.height
        aspect = self._stream.sample_aspect_ratio or Fraction(1)
        self.pixel_aspect = 1 / aspect if round(first.rotation / 90) % 2 else aspect

    def frames(self) -> Iterator[Frame]:
        """Yield each frame. A frame with no valid timestamp is placed 1 / `rate` after the previous one."""
        time, start = -1 / self.rate, None
        for frame in self._decoded:
            start = frame.time if start is None else start
            stamp = math.nan if frame.time is None else frame.time - start
            time = stamp if time < stamp < (self._duration or math.inf) + 1 else time + 1 / self.rate
            upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield Frame(time, np.ascontiguousarray(upright))

    def require_whole(self) -> None:
        """Report damage, after the last frame has been read. Raise a `UserError` if the video ended early."""
        has_duration = not self._container.format.flags & NO_STATED_DURATION
        ends_early = has_duration and self._data_end + 1 / self.rate < MIN_READ_SHARE * self._duration
        if ends_early or self._read_failed:
            total = f" of its {self._duration:.1f}" * ends_early
            raise UserError(
                f"{self.path} is damaged or cut short: only {self._data_end:.1f}{total} seconds could be "
                "read. Copy the file again."
            )
        if self._bad_packets:
            log.warning("%d of the frames in %s are damaged, and were skipped.", self._bad_packets, self.path)

    def close(self) -> None:
        self._container.close()

    def _decode(self) -> Iterator[Any]:
        """Yield the decoded frames. Sound is read too, because a stated duration may be that of the sound."""
        try:
            for packet in self._container.demux():
                if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = float((start + (packet.duration or 0)) * packet.time_base)
                    self._data_end = max(self._data_end, end)
                if packet.stream.index == self._stream.index:
                    try:
                        yield from packet.decode()
                    except av.FFmpegError:
                        self._bad_packets += 1
        except av.FFmpegError:
            self._read_failed = True


class VideoWriter:
    """Writes an MP4 file with the size of its first frame. The file can be played once it is closed.

    Args:
        path: The file to write.
        rate: The usual number of frames per second. Each frame still has its own time.
        pixel_aspect: The width of one pixel divided by its height.
        source: The name of the video that is being drawn, for messages.
    """

    def __init__(self, path: Path, rate: float, pixel_aspect: Fraction, source: str) -> None:
        self._path, self._pixel_aspect, self._source = path, pixel_aspect, source
        self._rate = Fraction(rate if rate <= MAX_RATE else 60).limit_denominator(1001)
        # Choose a clock in which a frame lasts a whole number of ticks, if the codec has such a clock.
        ticks_per_second = MAX_TICKS_PER_SECOND - MAX_TICKS_PER_SECOND % self._rate.numerator or 60000
        self._time_base = Fraction(1, ticks_per_second)
        self._container: Any = None
        self._period = max(1, round(1 / self._rate / self._time_base))  # ticks between the last two frames
        self._tick = -self._period

    def write(self, frame: Frame) -> None:
        with self._as_user_error():
            if self._container is None:
                self._start(*frame.pixels.shape[:2])
            picture = av.VideoFrame.from_ndarray(frame.pixels, "rgb24")
            self._period = max(1, round(frame.time / self._time_base) - self._tick)
            picture.pts = self._tick = self._tick + self._period
            picture.time_base = self._time_base
            self._encode(picture)

    def close(self) -> None:
        if self._container is not None:
            with self._as_user_error(), self._container:
                self._encode(None)  # flushes the encoder

    def _start(self, height: int, width: int) -> None:
        if max(height, width) > MAX_SIDE:
            raise UserError(
                f"{self._source} is {width}×{height} px, but a drawn video can be at most {MAX_SIDE} px on "
                "each side. Shrink the video, or save its frames as images."
            )
        self._container = av.open(str(self._path.absolute()), "w", "mp4")
        quality = {"qmin": "3", "qmax": "3"}
        self._stream = self._container.add_stream("mpeg4", self._rate, quality, width=width, height=height)
        self._stream.time_base = self._stream.codec_context.time_base = self._time_base
        self._stream.codec_context.sample_aspect_ratio = self._pixel_aspect

    def _encode(self, picture: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(picture):
            packet.duration = self._period  # players use this only for the last frame
            self._container.mux(packet)

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OverflowError) as error:
            raise UserError(
                f"The drawing of {self._source} cannot be written ({error}). "
                "Check the video's timestamps, and the free space on the disk."
            ) from error


def _open(path: Path) -> Any:
    """Open a file for reading. The path is made absolute, so that FFmpeg cannot take it for a URL."""
    return av.open(str(path.absolute()), metadata_errors="replace")
