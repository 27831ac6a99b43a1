"""Detecting objects in images that belong to no dataset."""

from collections.abc import Iterable, Iterator
from io import IOBase
from typing import NamedTuple, overload

import numpy as np

from frcnn.data.batch_sampler import BatchSpec
from frcnn.data.batches import make_batch
from frcnn.data.pictures import Picture, as_pixels
from frcnn.data.records import NO_OBJECTS, Record
from frcnn.data.transforms import inference_samples
from frcnn.evaluation.results import Result
from frcnn.inference.engine import detect_batches, inference_specs
from frcnn.inference.opening import Opened
from frcnn.progress import Progress, silent
from frcnn.tensors import Batch


class Prediction(NamedTuple):
    """One image's D detections, best first."""

    boxes: np.ndarray  # [D, 4] x1, y1, x2, y2 in the image's own pixels
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D] indices into `Predictor.classes`
    names: list[str]  # [D]


class Predictor:
    def __init__(self, opened: Opened) -> None:
        self.engine = opened.engine
        self.model, self.config, self.runtime = opened.engine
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
        config, (height, width, _) = self.config, pixels.shape
        samples = inference_samples([Record(0, None, height, width, 1, NO_OBJECTS)], config.input)
        specs = inference_specs(samples, config, self.runtime)

        def batches() -> Iterator[tuple[BatchSpec, Batch]]:
            for done, spec in enumerate(specs, start=1):
                yield spec, make_batch(spec, False, lambda _: pixels).to(self.runtime.device)
                if len(specs) > 1:
                    progress("Tiles", done, len(specs))

        return detect_batches(self.engine, batches())[0]

    def _predict(self, image: object) -> Prediction:
        result = self.detect(as_pixels(image, self.config.input))
        return Prediction(*result, [self.classes[label] for label in result.labels])
