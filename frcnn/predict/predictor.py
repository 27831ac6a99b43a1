"""Detecting objects in images that belong to no dataset."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from PIL import Image

from frcnn.data.images.pictures import Picture, as_pixels
from frcnn.inference.engine import AnyEngine, detect_image
from frcnn.inference.opening import Opened
from frcnn.predict.stream import ImageSource, detect_stream
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs

Draw = Callable[[np.ndarray, Instances, Sequence[str]], Image.Image]
DRAW_FROM = 0.5  # for a class without a threshold


class _Fields(NamedTuple):
    boxes: np.ndarray  # [D, 4] x1, y1, x2, y2 in the image's own pixels
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D] indices into `Predictor.classes`
    names: list[str]  # [D]


class Prediction(_Fields):
    """One image's D detections, best first. It unpacks as `boxes, scores, labels, names`."""

    _read: Callable[[], np.ndarray]
    _classes: Sequence[str]
    _draw: Draw
    _thresholds: np.ndarray

    def plot(self, min_score: float | None = None) -> Image.Image:
        """The image, with the detections from `min_score`: by default their class's threshold, or 0.5."""
        least = self._thresholds[self.labels] if min_score is None else min_score
        shown = Instances(boxes=self.boxes, scores=self.scores, labels=self.labels)[self.scores >= least]
        return self._draw(self._read(), shown, self._classes)

    def save(self, file: str | Path, min_score: float | None = None) -> Path:
        """Write `plot()` to an image file. Only a file that `save` wrote is ever replaced."""
        outputs, file = Outputs("save"), Path(file).expanduser()
        kind = Image.registered_extensions().get(file.suffix.lower())
        if kind not in Image.SAVE:
            raise UserError(f"A prediction is saved as an image, such as drawn.jpg, and not as {file}.")
        with outputs.writing(outputs.claim_file(file, "file name")) as scratch:
            self.plot(min_score).save(scratch, kind, quality=90)
        return file

    def _repr_jpeg_(self) -> bytes:
        """How a notebook shows it."""
        self.plot().save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()


class Predictor:
    def __init__(self, opened: Opened[AnyEngine], draw: Draw) -> None:
        self.engine, self._opened, self._draw = opened.engine, opened, draw
        self.model, self.config, self.runtime = self.engine.model, self.engine.config, self.engine.runtime
        self.classes, self.category_ids = opened.info.classes, opened.info.category_ids

    @overload
    def __call__(self, images: Picture) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[Picture]) -> list[Prediction]: ...

    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """One prediction for a path, a PIL image, an array or a tensor, and a list for a list or a batch."""
        if hasattr(images, "shape"):
            several = len(images.shape) == 4
        else:
            several = isinstance(images, Iterable) and not isinstance(images, str | bytes | io.IOBase)
        predictions = list(self._predict(images if several else [images]))
        return predictions if several else predictions[0]

    def detect(self, pixels: np.ndarray) -> Instances:
        """`pixels` is `[H, W, 3]` uint8 RGB."""
        return self._opened.kept(detect_image(self.engine, pixels))

    def _predict(self, images: Iterable[object]) -> Iterator[Prediction]:
        may_be_reused = not isinstance(images, list)  # as by a camera that refills one array
        paths: deque[Path | None] = deque()

        def source(image: object) -> ImageSource:
            paths.append(Path(image).expanduser().absolute() if isinstance(image, str | PathLike) else None)
            read = partial(as_pixels, image, self.config.input)
            return str(paths[-1] or "this image"), (lambda: read().copy()) if may_be_reused else read

        for seen in detect_stream(self.engine, map(source, images)):
            if isinstance(seen, UserError):
                raise seen
            result, path = self._opened.kept(seen.result), paths.popleft()
            found = Prediction(
                result.boxes, result.scores, result.labels, [self.classes[label] for label in result.labels]
            )
            # A file is read again to be drawn, so that the predictions of a long list of files stay small.
            found._read = (
                partial(as_pixels, path, self.config.input) if path else partial(np.asarray, seen.pixels)
            )
            found._classes, found._draw = self.classes, self._draw
            found._thresholds = np.nan_to_num(self._opened.class_thresholds, nan=DRAW_FROM)
            yield found
