"""The detections in one image, as `frcnn.load` returns them."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.predict.captions import detection_captions
from frcnn.predict.drawing import draw_at_full_size
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The D detections in one image, in order of falling score.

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

    def __iter__(self) -> Iterator[Any]:
        """Yield the boxes, the scores, the labels and the names, so that a prediction can be unpacked."""
        return iter((self.boxes, self.scores, self.labels, self.names))

    def __len__(self) -> int:
        """Return the number of detections."""
        return len(self._detections)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Prediction":
        """Return the detections that a boolean mask, a slice, a list of indices or one index selects."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(self, _detections=self._detections[rows])

    def __repr__(self) -> str:
        columns = {**self._detections.columns(), "names": self.names}
        return f"Prediction({', '.join(f'{name}={column!r}' for name, column in columns.items())})"

    def plot(self, min_score: float | None = None) -> Image.Image:
        """Return the image with the confident detections drawn on it.

        Args:
            min_score: The lowest score to draw. The default is the class's value in
                `detection.class_thresholds`, or else the run's best threshold by F1, or else 0.5.

        Example:
            prediction.plot(min_score=0).show()
        """
        min_scores = self._confident_scores[self.labels] if min_score is None else min_score
        shown = self._detections[self.scores >= min_scores]
        return draw_at_full_size(self._read_image(), shown, detection_captions(shown, self._classes))

    def save(self, file: str | PathLike[str], min_score: float | None = None) -> Path:
        """Write the result of `plot` to an image file, and return the file's path.

        Several threads or processes may call this at the same time.

        Args:
            file: The file to write. Its extension chooses the format. An existing file is replaced only if
                `save` wrote it.
            min_score: The lowest score to draw, as in `plot`.

        Example:
            prediction.save("drawn.jpg")
        """
        outputs, file = Outputs("save"), Path(file).expanduser()
        image_format = Image.registered_extensions().get(file.suffix.lower())
        if image_format not in Image.SAVE:
            raise UserError(f"A prediction is saved as an image, so {file} needs an extension such as .jpg.")
        with outputs.writing(outputs.claim_file(file, "file name")) as scratch:
            self.plot(min_score).save(scratch, image_format, quality=90)
        return file

    def _repr_jpeg_(self) -> bytes:
        """Return the drawing as a JPEG. A notebook calls this method to show a prediction."""
        self.plot().save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()
