"""The detector that `frcnn.load` returns, for images and videos that belong to no dataset."""

import io
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np

from frcnn.data.images.pictures import Picture, as_pixels
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.addresses import Address, as_address, is_like_a_url
from frcnn.predict.frames import check_video_options, detect_frames, open_video
from frcnn.predict.media import find_media, is_video
from frcnn.predict.prediction import Prediction
from frcnn.predict.stream import ImageSource, detect_stream
from frcnn.predict.tracking import Tracker
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent

log = logging.getLogger(__name__)


class Predictor:
    """A trained detector. Call it with an image to get a `Prediction`.

    Attributes:
        classes: The class names, which a prediction's `labels` index.
        category_ids: The id that the training data gave to each class.
        config: The settings that the model runs with.
        model: The PyTorch module, or the exported graph.
        runtime: The device and the precision.
    """

    def __init__(self, opened: Opened[AnyEngine]) -> None:
        self.engine, self._opened = opened.engine, opened
        self.model, self.config, self.runtime = self.engine.model, self.engine.config, self.engine.runtime
        self.classes, self.category_ids = opened.info.classes, opened.info.category_ids

    @overload
    def __call__(self, images: Picture) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[Picture]) -> list[Prediction]: ...

    def __call__(self, images: Any) -> Prediction | list[Prediction] | Iterator[Prediction]:
        """Detect the objects in one image, in several, or in a video.

        Args:
            images: A path, a PIL image, or an RGB array or tensor. An iterable of those, a batch with four
                axes, or a folder gives a list of predictions. A video, a camera's number or a stream's URL
                gives the same as the method `video`.

        Example:
            first, second = detector(["a.jpg", "b.jpg"])
        """
        path = Path(images).expanduser() if isinstance(images, str | PathLike) else None
        if as_address(images) or (path and not path.is_dir() and is_video(path)):
            return self.video(images)
        if path and path.is_dir():
            images = _images_in(path)
        if hasattr(images, "shape"):
            several = len(images.shape) == 4
        else:
            several = isinstance(images, Iterable) and not isinstance(images, str | bytes | io.IOBase)
        predictions = list(self._predict(images if several else [images]))
        return predictions if several else predictions[0]

    def video(
        self,
        source: str | PathLike[str] | int,
        *,
        stride: int = 1,
        track: bool = False,
        reconnect: float = 60,
    ) -> Generator[Prediction, None, None]:
        """Return a generator of a prediction for each frame of a video. It reads frames as they are needed.

        A live source gives its newest frame each time, and drops those that arrived in between.

        Args:
            source: A video file, a camera's number, or a stream's URL.
            stride: The step from one used frame to the next.
            track: Whether to follow the objects, and give each prediction `track_ids`.
            reconnect: For how many seconds to try to reopen a live source that has broken.

        Example:
            for prediction in detector.video("clip.mp4", track=True):
                print(prediction.frame, prediction.track_ids)
        """
        check_video_options(stride, track, reconnect)
        where = as_address(source) or Path(str(source)).expanduser().absolute()
        predictions = self._predict_frames(where, stride, track, reconnect)
        first = next(predictions)  # a source that cannot be opened raises now, and not in the caller's loop

        def each() -> Generator[Prediction, None, None]:
            with closing(predictions):
                yield first
                yield from predictions

        return each()

    def _predict_frames(
        self, where: Path | Address, stride: int, track: bool, reconnect: float
    ) -> Generator[Prediction, None, None]:
        path, confident = where if isinstance(where, Path) else None, self._opened.confident_scores
        with closing(open_video(where, reconnect)) as video:
            tracker = Tracker(confident, video.rate / stride) if track else None
            for frame, detections, track_ids, _ in detect_frames(
                self._opened, video, stride, tracker, silent
            ):
                image = partial(np.asarray, frame.pixels), frame.pixels.shape[:2]
                yield Prediction(
                    detections, self.classes, confident, *image, path, frame.number, frame.time, track_ids
                )
            video.require_whole()

    def _predict(self, images: Iterable[object]) -> Iterator[Prediction]:
        must_copy = not isinstance(images, list)  # a generator may refill one array, as a camera does
        paths: deque[Path | None] = deque()

        def source(image: object) -> ImageSource:
            if is_like_a_url(image):
                raise UserError("A URL cannot be one of several images. Give a stream by itself.")
            paths.append(Path(image).expanduser().absolute() if isinstance(image, str | PathLike) else None)
            read = partial(as_pixels, image, self.config.input)
            return ImageSource(str(paths[-1] or "this image"), (lambda: read().copy()) if must_copy else read)

        for outcome in detect_stream(self.engine, map(source, images)):
            if isinstance(outcome, UserError):
                raise outcome
            # A file is read again to be drawn, so that the predictions for many files take little memory.
            path = paths.popleft()
            read = (
                partial(as_pixels, path, self.config.input) if path else partial(np.asarray, outcome.pixels)
            )
            detections = self._opened.apply_class_thresholds(outcome.detections)
            size = outcome.pixels.shape[:2]
            yield Prediction(detections, self.classes, self._opened.confident_scores, read, size, path)


def _images_in(folder: Path) -> list[Path]:
    """Return the images that `predict` would find in a folder."""
    media = find_media([folder])
    if videos := [file.path for file in media if file.is_video]:
        log.warning(
            "Videos skipped: %d, such as %s. Give the detector one video at a time.", len(videos), videos[0]
        )
    return [file.path for file in media if not file.is_video]
