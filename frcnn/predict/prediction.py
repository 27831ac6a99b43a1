"""The detections in one image, as `frcnn.load` returns them."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from frcnn.predict.captions import detection_captions
from frcnn.predict.drawing import draw_at_full_size
from frcnn.structures.instances import Instances
from frcnn.structures.masks import pixel_window, rasterise
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The D detections in one image, in order of falling score.

    Attributes:
        path: The file of the image or the video, or None for any other input.
        frame: For a video, the number of the frame, counted from 0.
        time: For a video, the seconds since its first frame.
        track_ids: `[D]`, for a tracked video: each detection's track, or -1 if it is on none.

    Example:
        prediction = frcnn.load(run)("photo.jpg")
        boxes, scores, labels, names = prediction
        confident = prediction[prediction.scores > 0.5]
        print(len(confident))
        confident.save("drawn.jpg")
    """

    _detections: Instances
    _classes: Sequence[str]
    _confident_scores: np.ndarray  # for each class, the lowest score that is drawn by default
    _read_image: Callable[[], np.ndarray]
    _image_size: tuple[int, int]
    path: Path | None = None
    frame: int | None = None
    time: float | None = None
    track_ids: np.ndarray | None = None

    @property
    def boxes(self) -> np.ndarray:
        """`[D, 4]`: `x1, y1, x2, y2` in the pixels of the upright image."""
        return self._detections.boxes

    @property
    def scores(self) -> np.ndarray:
        """`[D]`: the confidence of each detection, from 0 to 1."""
        return self._detections.scores

    @property
    def labels(self) -> np.ndarray:
        """`[D]`: the index of each detection's class in `Predictor.classes`."""
        return self._detections.labels

    @property
    def names(self) -> list[str]:
        """The name of each detection's class."""
        return [self._classes[label] for label in self.labels]

    @cached_property
    def masks(self) -> np.ndarray | None:
        """`[D, H, W]` bool: each detection's pixels, or None unless the model's task is masks.

        The array is made when it is first used. For a large image, select the detections first.
        """
        if self._detections.shapes is None:
            return None
        masks = np.zeros((len(self), *self._image_size), bool)
        for mask, shape in zip(masks, self._detections.shapes, strict=True):
            x1, y1, x2, y2 = window = pixel_window(shape, self._image_size)
            mask[y1:y2, x1:x2] = rasterise(shape, window)
        return masks

    @property
    def corners(self) -> np.ndarray | None:
        """`[D, 4, 2]`: the corners, clockwise on screen, or None unless the model's task is rotated."""
        return self._detections.corners

    def __iter__(self) -> Iterator[Any]:
        """Yield the boxes, the scores, the labels and the names, so that a prediction can be unpacked."""
        return iter((self.boxes, self.scores, self.labels, self.names))

    def __len__(self) -> int:
        """Return the number of detections."""
        return len(self._detections)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Prediction":
        """Return the detections that a boolean mask, a slice, a list of indices or one index selects."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        track_ids = None if self.track_ids is None else self.track_ids[rows]
        return replace(self, _detections=self._detections[rows], track_ids=track_ids)

    def __repr__(self) -> str:
        columns = {**self._detections.replace(shapes=None).columns(), "names": self.names}
        return f"Prediction({', '.join(f'{name}={column!r}' for name, column in columns.items())})"

    def to_supervision(self) -> "supervision.Detections":
        """Return the detections in the form that the supervision library takes, which must be installed.

        Class names, masks, rotated boxes and track ids are included.

        Example:
            in_zone = zone.trigger(prediction[prediction.scores > 0.5].to_supervision())
        """
        try:
            import supervision
        except ImportError as error:
            raise UserError(
                "to_supervision needs the supervision library. Run: pip install supervision"
            ) from error
        data: dict[str, Any] = {"class_name": np.array(self.names, str)}
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners.copy()
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=self.masks,
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            tracker_id=self.track_ids,
            data=data,
        )

    def plot(self, min_score: float | None = None, captions: bool = True) -> Image.Image:
        """Return the image with the confident detections drawn on it.

        Args:
            min_score: The lowest score to draw. The default is the class's value in
                `detection.class_thresholds`, or else the run's best threshold by F1, or else 0.5.
            captions: Whether to write each detection's class and score beside it.

        Example:
            prediction.plot(min_score=0).show()
        """
        min_scores = self._confident_scores[self.labels] if min_score is None else min_score
        shown = self[self.scores >= min_scores]
        texts = detection_captions(shown._detections, self._classes, shown.track_ids) if captions else None
        return draw_at_full_size(self._read_image(), shown._detections, texts)

    def save(self, file: str | PathLike[str], min_score: float | None = None, captions: bool = True) -> Path:
        """Write the result of `plot` to an image file, and return the file's path.

        Several threads or processes may call this at the same time.

        Args:
            file: The file to write. Its extension chooses the format. An existing file is replaced only if
                `save` wrote it.
            min_score: The lowest score to draw, as in `plot`.
            captions: Whether to write captions, as in `plot`.

        Example:
            prediction.save("drawn.jpg")
        """
        outputs, file = Outputs("save"), Path(file).expanduser()
        image_format = Image.registered_extensions().get(file.suffix.lower())
        if image_format not in Image.SAVE:
            raise UserError(f"A prediction is saved as an image, so {file} needs an extension such as .jpg.")
        with outputs.writing(outputs.claim_file(file, "file name")) as scratch:
            self.plot(min_score, captions).save(scratch, image_format, quality=90)
        return file

    def _repr_jpeg_(self) -> bytes:
        """Return the drawing as a JPEG. A notebook calls this method to show a prediction."""
        self.plot().save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()
