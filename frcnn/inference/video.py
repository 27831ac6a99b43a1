"""Reading and writing video, one RGB frame at a time. Frames need not be evenly spaced."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from frcnn.errors import UserError

log = logging.getLogger(__name__)
MAX_RATE = 480  # frames per second; a file that states more is usually stating its clock's resolution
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

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each frame with its time in seconds. Raises after the last, if there was none or many are lost."""
        frames, time, duration = 0, -1 / self.rate, self.length / self.rate
        while (frame := self.capture.read()[1]) is not None:
            stamp = self.capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            time = stamp if time < stamp < (duration or math.inf) + 1 else time + 1 / self.rate
            frames += 1
            yield time, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        if not frames:
            raise UserError(f"{self.path}: unreadable video (missing, damaged or not a video).")
        if frames < 0.9 * self.length - 1 and time < 0.9 * duration:
            if _lacks_frames(self.path):
                raise UserError(
                    f"{self.path} is damaged or cut short: only {time:.1f} of its {duration:.1f} seconds "
                    "could be read."
                )
            log.info("%s lasts %.1f seconds, and its last frame is at %.1f.", self.path, duration, time)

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
    """MPEG-4 at a constant rate, at the first frame's size. A frame is shown until the next one's time."""

    def __init__(self, path: Path, rate: float) -> None:
        # The codec takes a fraction with terms below 65,536, which 66.667 is not.
        self.rate = rate if rate < 65 else round(rate, 2) if rate <= MAX_RATE else 60
        self.path, self.written = path, 0
        self.writer: cv2.VideoWriter | None = None

    def write(self, time: float, frame: np.ndarray) -> None:
        if self.writer is None:
            self.size = [side + side % 2 for side in frame.shape[1::-1]]  # the codec needs even sides
            self.writer = cv2.VideoWriter(
                _for_opencv(self.path), cv2.VideoWriter.fourcc(*"mp4v"), self.rate, self.size
            )
            if not self.writer.isOpened():
                raise UserError(f"No video can be written in {self.path.parent}. Choose another --out.")
            self.start = time
        slot = round((time - self.start) * self.rate)
        for _ in range(self.written, slot):
            self.writer.write(self.last)
        self.last: np.ndarray = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), self.size)
        self.written = max(self.written, slot)

    def close(self) -> None:
        if self.writer is not None and self.writer.isOpened():
            self.writer.write(self.last)
            self.writer.release()
