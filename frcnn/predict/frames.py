"""Opening a video, and detecting and tracking the objects in its frames."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.addresses import Address
from frcnn.predict.stream import ImageSource, detect_stream
from frcnn.predict.tracking import Tracker, require_tracker
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

if TYPE_CHECKING:
    from frcnn.predict.live import Source, Video
    from frcnn.predict.video import Frame


class DetectedFrame(NamedTuple):
    frame: "Frame"
    detections: Instances  # those that reach their class's own threshold, if it has one
    track_ids: np.ndarray | None  # [D], if the video is tracked
    track_counts: np.ndarray | None  # for each class, the number of tracks up to this frame


def check_video_options(stride: int, track: bool, reconnect: float) -> None:
    """Raise a `UserError` for an option that cannot work, before any video is opened."""
    if not isinstance(stride, int | np.integer) or not 1 <= stride < 1 << 31:
        raise UserError(f"--stride must be a whole number of at least 1, not {stride}.")
    if not reconnect >= 0:
        raise UserError(f"--reconnect must be a number of seconds, or inf for no limit, not {reconnect}.")
    if track:
        require_tracker()


def open_video(where: Path | Address, reconnect_seconds: float = 0) -> "Video":
    """Open a video file, a camera or a stream. A URL of a video that has an end is read like a file."""
    from frcnn.predict.live import Camera, LiveVideo
    from frcnn.predict.video import VideoReader  # PyAV is imported only when it is needed

    def connect() -> "Source":
        if isinstance(where, Address) and isinstance(where.target, int):
            return Camera(where.target)
        return VideoReader(where)

    source = connect()
    if isinstance(source, VideoReader) and not source.is_live:
        return source
    return LiveVideo(source, connect, reconnect_seconds)


def detect_frames(
    opened: Opened[AnyEngine], video: "Video", stride: int, tracker: Tracker | None, progress: Progress
) -> Iterator[DetectedFrame]:
    """Yield every `stride`-th frame with its detections. A live frame never waits for a batch to fill."""
    waiting: deque[Frame] = deque()

    def sources() -> Iterator[ImageSource]:
        for frame in video.frames(stride, progress):
            waiting.append(frame)
            yield ImageSource(video.name, partial(np.asarray, frame.pixels))

    for outcome in detect_stream(opened.engine, sources(), progress, batched=not video.is_live):
        if isinstance(outcome, UserError):
            raise outcome
        detections = opened.apply_class_thresholds(outcome.detections)
        if tracker:
            yield DetectedFrame(
                waiting.popleft(), detections, tracker.update(detections), tracker.counts.copy()
            )
        else:
            yield DetectedFrame(waiting.popleft(), detections, None, None)
