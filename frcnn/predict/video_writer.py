"""Writing an MP4 file that browsers can play, one RGB frame at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
ENCODERS = {  # with their options, in order of preference; all but the last write H.264
    "libx264": {"crf": "20", "preset": "veryfast", "tune": "zerolatency"},
    "libopenh264": {"qmin": "20", "qmax": "24"},
    "mpeg4": {"qmin": "3", "qmax": "3"},
}
MAX_RATE = 480  # a file that states a higher rate is usually stating the resolution of its clock
MAX_TICKS_PER_SECOND, MAX_SIDE = 65535, 8191  # limits of the MPEG-4 codec
MAX_PERIOD = 1 << 30  # in ticks, which is over four hours; MP4 cannot show one frame for much longer
BT601 = 6  # FFmpeg's number for the colour matrix with which it converts RGB
FINISHED = {"movflags": "faststart"}  # a browser can start to play before it has the whole file
GROWING = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """Writes an MP4 file with the size of its first frame. An odd side gains a pixel, as H.264 requires.

    Args:
        path: The file to write.
        rate: The usual number of frames per second. Each frame still has its own time.
        pixel_aspect: The width of one pixel divided by its height.
        source: The name of the video that is being drawn, for messages.
        growing: Whether the file must be playable while it is written, and not only once it is closed.
    """

    def __init__(
        self, path: Path, rate: float, pixel_aspect: Fraction, source: str, growing: bool = False
    ) -> None:
        self._path, self._pixel_aspect, self._source, self._growing = path, pixel_aspect, source, growing
        self._rate = Fraction(max(rate, 0.001) if rate <= MAX_RATE else 60).limit_denominator(1001)
        # Choose a clock in which a frame lasts a whole number of ticks, if the codec has such a clock.
        ticks_per_second = MAX_TICKS_PER_SECOND - MAX_TICKS_PER_SECOND % self._rate.numerator
        self._time_base = Fraction(1, ticks_per_second or 60000)
        self._container: Any = None
        self._period = max(1, round(1 / self._rate / self._time_base))  # ticks between the last two frames
        self._tick = -self._period

    def write(self, time: float, pixels: np.ndarray) -> None:
        """Add the frame `[H, W, 3]` that is shown from `time`, in seconds after the first frame."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        with self._as_user_error():
            if self._container is None:
                self._start(*pixels.shape[:2])
            else:
                self._period = min(max(1, round(time / self._time_base) - self._tick), MAX_PERIOD)
            picture = av.VideoFrame.from_ndarray(pixels, "rgb24")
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
                f"{self._source} is {width}×{height} px, but a drawn video can be at most {MAX_SIDE - 1} px "
                "on each side. Shrink the video, or save its frames as images."
            )
        encoder = next(name for name in ENCODERS if name in av.codecs_available)
        if encoder == "mpeg4":
            log.warning(
                "This build of PyAV has no H.264 encoder, so browsers cannot play the drawing of %s. "
                "The wheel from `pip install av` has one.",
                self._source,
            )
        self._container = av.open(
            str(self._path.absolute()), "w", "mp4", GROWING if self._growing else FINISHED
        )
        options = dict(ENCODERS[encoder])
        self._stream = self._container.add_stream(encoder, self._rate, options, width=width, height=height)
        self._stream.time_base = self._stream.codec_context.time_base = self._time_base
        self._stream.codec_context.sample_aspect_ratio = self._pixel_aspect
        self._stream.codec_context.pix_fmt, self._stream.codec_context.colorspace = "yuv420p", BT601

    def _encode(self, picture: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(picture):
            packet.duration = self._period  # players use this only for the last frame
            self._container.mux(packet)

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise UserError(
                f"The drawing of {self._source} cannot be written ({error}). "
                "Check the free space on the disk."
            ) from error
