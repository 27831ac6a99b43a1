"""Detecting objects in images that belong to no dataset."""

from collections.abc import Iterable, Iterator
from io import IOBase
from os import PathLike
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from frcnn.data.batches import make_batch
from frcnn.data.images import MAX_PIXELS, read_header, read_image, to_rgb
from frcnn.data.plans import Plan
from frcnn.data.problems import BadFile
from frcnn.data.records import NO_OBJECTS, Record
from frcnn.data.views import plain_views
from frcnn.errors import UserError
from frcnn.evaluation.detect import detect_batches, plan_inference
from frcnn.evaluation.results import Result
from frcnn.inference.media import VIDEO_SUFFIXES
from frcnn.inference.opening import Opened
from frcnn.progress import Progress, silent
from frcnn.tensors import Batch

Picture = str | PathLike[str] | np.ndarray | Image.Image


class Prediction(NamedTuple):
    """One image's D detections, best first."""

    boxes: np.ndarray  # [D, 4] x1, y1, x2, y2 in the image's own pixels
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D] indices into `Predictor.classes`
    names: list[str]  # [D]


class Predictor:
    def __init__(self, opened: Opened) -> None:
        self.model, self.runtime = opened.model, opened.runtime
        self.classes, self.category_ids = opened.info.classes, opened.info.category_ids

    @overload
    def __call__(self, images: Picture) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[Picture]) -> list[Prediction]: ...

    def __call__(self, images: Picture | Iterable[Picture]) -> Prediction | list[Prediction]:
        """One prediction for a path, an RGB array or a PIL image, and a list for several."""
        if isinstance(images, Iterable) and not (
            isinstance(images, str | bytes | IOBase) or hasattr(images, "shape")
        ):
            return [self._predict(image) for image in images]
        return self._predict(images)

    def detect(self, pixels: np.ndarray, progress: Progress = silent) -> Result:
        """`pixels` is `[H, W, 3]` uint8 RGB. The progress is through its tiles."""
        config, (height, width, _) = self.model.config, pixels.shape
        views = plain_views([Record(0, None, height, width, 1, NO_OBJECTS)], config.input)
        plans = plan_inference(views, config, self.runtime)

        def batches() -> Iterator[tuple[Plan, Batch]]:
            for done, plan in enumerate(plans, start=1):
                yield plan, make_batch(plan, False, lambda _: pixels).to(self.runtime.device)
                if len(plans) > 1:
                    progress("Tiles", done, len(plans))

        return detect_batches(self.model, batches(), self.runtime)[0]

    def _predict(self, image: object) -> Prediction:
        result = self.detect(as_pixels(image))
        return Prediction(*result, [self.classes[label] for label in result.labels])


def as_pixels(image: object) -> np.ndarray:
    """`[H, W, 3]` uint8 RGB, upright, just as training would read the image from a file."""
    if isinstance(image, str | PathLike):
        path = str(Path(image).expanduser())
        if Path(path).suffix.lower() in VIDEO_SUFFIXES:
            raise UserError(f"{path} is a video. Give its frames, or use `frcnn predict`.")
        try:
            return read_image(path, read_header(path).orientation)
        except BadFile as error:
            raise UserError(f"{path}: {error.cause}.") from error
    if isinstance(image, Image.Image):
        try:
            upright = ImageOps.exif_transpose(image)
        except OSError as error:
            raise UserError(f"The image cannot be read ({error}).") from error
        image = upright if upright.mode.startswith(("I", "F")) else upright.convert("RGBA")
    array = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)  # channels first, as PyTorch has them
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size or array[0, 0].size > 4:
        raise UserError(
            f"An image is a path, a PIL image or an RGB array [H, W, 3], but this {type(image).__name__} has "
            f"the shape {list(array.shape)}. Open encoded bytes with PIL, and give several as a list."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(
            f"The image is over the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into parts."
        )
    if array.dtype.kind == "f" and array.min() < -0.25 * array.max() and array.min() < -0.1:
        raise UserError("The image has negative values, so it looks normalised. Give 0 to 1, or 0 to 255.")
    return to_rgb(array.astype(np.float32) if array.dtype == bool else array)
