"""Reading and writing video, one RGB frame at a time."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from frcnn.errors import UserError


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

    def __iter__(self) -> Iterator[np.ndarray]:
        """Raises after the last frame, if there was none or many are missing."""
        frames = 0
        while (frame := self.capture.read()[1]) is not None:
            frames += 1
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        if not frames:
            raise UserError(f"{self.path}: unreadable video (missing, damaged or not a video).")
        if frames < 0.9 * self.length - 1:
            raise UserError(f"{self.path}: only {frames} of its {self.length} frames could be read.")

    def close(self) -> None:
        self.capture.release()


class VideoWriter:
    """MPEG-4, at the size of the first frame."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path, self.rate = path, rate
        self.writer: cv2.VideoWriter | None = None

    def write(self, frame: np.ndarray) -> None:
        if self.writer is None:
            self.size = [side + side % 2 for side in frame.shape[1::-1]]  # the codec needs even sides
            self.writer = cv2.VideoWriter(
                _for_opencv(self.path), cv2.VideoWriter.fourcc(*"mp4v"), self.rate, self.size
            )
            if not self.writer.isOpened():
                raise UserError(f"{self.path} cannot be written. Choose another --out.")
        self.writer.write(cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), self.size))

    def close(self) -> None:
        if self.writer is not None:
            self.writer.release()
