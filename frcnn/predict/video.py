"""Reading a video file or a stream with PyAV, one RGB frame at a time."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from frcnn.predict.addresses import Address
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent

log = logging.getLogger(__name__)
DEFAULT_RATE = 25.0  # frames per second, for a file that states no rate
MIN_READ_SHARE = 0.9  # a video that ends before this share of its stated duration counts as cut short
# FFmpeg only estimates the duration of formats with these flags, such as MPEG-TS and raw H.264.
NO_STATED_DURATION = (av.format.Flags.ts_discont | av.format.Flags.no_timestamps).value
SEGMENTED = ("hls", "dash")  # these formats deliver a stream as a series of small files
STREAM_TIMEOUT = 10  # in seconds; a stream that is silent for longer counts as broken
# By default, FFmpeg examines a stream for five seconds before it gives the first frame.
STREAM_OPTIONS = {"analyzeduration": "1000000"}
RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}  # RTSP over UDP loses packets.
# Before version 19, PyAV needs this option to open a video whose title is not UTF-8. Version 19 removed it.
ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)


class Frame(NamedTuple):
    number: int  # counted from 0, with the skipped frames
    time: float  # in seconds after the first frame; frames need not be evenly spaced
    pixels: np.ndarray  # [H, W, 3] uint8 RGB, upright


class Picture(NamedTuple):
    """A decoded frame, which is converted to RGB only if it is used."""

    time: float
    pixels: Callable[[], np.ndarray]


def holds_video(path: Path) -> bool:
    """Return whether a file holds a video. Images and text do not count, although FFmpeg opens them."""
    with suppress(av.FFmpegError), _open(path) as container:
        name = container.format.name
        return bool(container.streams.video) and not name.endswith(("_pipe", "image2", "tty"))
    return False


class VideoReader:
    """The frames of a video file or a stream. Close it after use.

    Attributes:
        name: The file's path or the stream's public name, for messages.
        is_live: Whether this is a stream with no known end.
        is_segmented: Whether the frames arrive several seconds at a time.
        rate: The usual number of frames per second.
        length: The number of frames. It is an estimate in some formats, and 0 if it is unknown.
        frame_pixels: The number of pixels in a frame.
        pixel_aspect: The width of one pixel divided by its height, in the upright frame.

    Raises:
        UserError: The video cannot be opened, or has no frame that can be decoded.
    """

    def __init__(self, where: Path | Address) -> None:
        self.name = where.name if isinstance(where, Address) else str(where)
        try:
            self._container = _open(where)
        except (av.FFmpegError, UnicodeError) as error:  # FFmpeg's own message would show a whole URL
            raise _unreadable(where, getattr(error, "strerror", "bad address")) from None
        self._stream = self._container.streams.best("video")
        self._data_end = 0.0  # the time at which the last packet of any stream ends, in seconds
        self._bad_packets, self._read_failed = 0, False
        decoded = self._decode()
        if self._stream is None or (first := next(decoded, None)) is None:
            self.close()
            raise _unreadable(where, None)
        self._decoded = chain([first], decoded)

        self.rate = float(self._stream.guessed_rate or self._stream.average_rate or DEFAULT_RATE)
        self._duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg shortens the duration of an AVI that was cut off
            self._duration = self._stream.frames * float(self._stream.time_base)
        self.length = self._stream.frames or round(self._duration * self.rate)
        self.frame_pixels = first.width * first.height
        aspect = self._stream.sample_aspect_ratio or Fraction(1)
        self.pixel_aspect = 1 / aspect if round(first.rotation / 90) % 2 else aspect
        self.is_segmented = self._container.format.name in SEGMENTED
        has_end = self._duration > 0 or (not self.is_segmented and (self._container.size or 0) > 0)
        self.is_live = isinstance(where, Address) and not has_end

    def frames(self, stride: int = 1, progress: Progress = silent) -> Iterator[Frame]:
        """Yield every `stride`-th frame. `progress` is accepted for the sake of a live video, which waits."""
        for number, (time, pixels) in islice(enumerate(self.pictures()), 0, None, stride):
            yield Frame(number, time, pixels())

    def pictures(self) -> Iterator[Picture]:
        """Yield each frame. A frame with no valid timestamp is placed 1 / `rate` after the previous one."""
        time, start = -1 / self.rate, None
        for frame in self._decoded:
            start = frame.time if start is None else start
            stamp = math.nan if frame.time is None else frame.time - start
            time = stamp if time < stamp < (self._duration or math.inf) + 1 else time + 1 / self.rate
            yield Picture(time, partial(_upright_pixels, frame))

    def require_whole(self) -> None:
        """Report damage, after the last frame has been read. Raise a `UserError` if the video ended early."""
        has_duration = not self._container.format.flags & NO_STATED_DURATION
        ends_early = has_duration and self._data_end + 1 / self.rate < MIN_READ_SHARE * self._duration
        if ends_early or self._read_failed:
            total = f" of its {self._duration:.1f}" * ends_early
            raise UserError(
                f"{self.name} is damaged or cut short: only {self._data_end:.1f}{total} seconds could be "
                "read. Copy the file again."
            )
        if self._bad_packets:
            log.warning("%d of the frames in %s are damaged, and were skipped.", self._bad_packets, self.name)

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


def _open(where: Path | Address) -> Any:
    """Open a video for reading. A path is made absolute, so that FFmpeg cannot take it for a URL."""
    if isinstance(where, Path):
        return av.open(str(where.absolute()), **ANY_METADATA)
    options = STREAM_OPTIONS | (RTSP_OPTIONS if str(where.target).startswith("rtsp") else {})
    return av.open(str(where.target), container_options=options, timeout=STREAM_TIMEOUT, **ANY_METADATA)


def _unreadable(where: Path | Address, reason: str | None) -> UserError:
    """Return the error for a video that failed to open for `reason`, or that opened and has no frame."""
    if isinstance(where, Path):
        return UserError(f"{where} is missing, damaged or not a video. Check that it plays, or remove it.")
    if reason is None:
        return UserError(f"No frame can be read from {where.name}. If it is a file, download it first.")
    return UserError(
        f"{where.name} cannot be opened ({reason}). Check the address, the user name and the password. "
        "In a password, write / as %2F, ? as %3F, # as %23, @ as %40 and % as %25."
    )


def _upright_pixels(frame: Any) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
