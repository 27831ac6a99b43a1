"""The detector that `frcnn.load` returns, for images that belong to no dataset."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np

from frcnn.data.images.pictures import Picture, as_pixels
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.prediction import Prediction
from frcnn.predict.stream import ImageSource, detect_stream
from frcnn.utils.errors import UserError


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

    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """Detect the objects in one image or in several.

        Args:
            images: A path, a PIL image, or an RGB array or tensor. An iterable of those, or a batch with four
                axes, gives a list of predictions.

        Example:
            first, second = detector(["a.jpg", "b.jpg"])
        """
        if hasattr(images, "shape"):
            several = len(images.shape) == 4
        else:
            several = isinstance(images, Iterable) and not isinstance(images, str | bytes | io.IOBase)
        predictions = list(self._predict(images if several else [images]))
        return predictions if several else predictions[0]

    def _predict(self, images: Iterable[object]) -> Iterator[Prediction]:
        must_copy = not isinstance(images, list)  # a generator may refill one array, as a camera does
        paths: deque[Path | None] = deque()

        def source(image: object) -> ImageSource:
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
            yield Prediction(detections, self.classes, self._opened.confident_scores, read)
