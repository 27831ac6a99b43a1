"""The one form that every dataset takes, whatever its format."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from frcnn.data.images.orientation import stored_boxes
from frcnn.data.images.pixels import PixelRange
from frcnn.data.problems import Problem

ImageId = int | str
Box = tuple[float, float, float, float]


class Objects(NamedTuple):
    """An image's N objects as they were labelled, which is what scoring uses."""

    boxes: np.ndarray  # [N, 4] float64; may reach outside the image
    labels: np.ndarray  # [N] indices into the dataset's classes
    areas: np.ndarray  # [N] for COCO's size buckets
    difficult: np.ndarray  # [N]
    crowd: np.ndarray  # [N]
    usable: np.ndarray  # [N] False for duplicates and boxes with no area, which training leaves out
    dont_care: np.ndarray = np.zeros((0, 4))  # [I, 4] regions that neither train nor score, for any class

    @property
    def scored(self) -> np.ndarray:
        """Which objects count toward recall."""
        return ~(self.difficult | self.crowd)


NO_OBJECTS = Objects(np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0), *np.zeros((3, 0), bool))


class TrainingBoxes(NamedTuple):
    boxes: np.ndarray  # [G, 4] float32, inside the image
    labels: np.ndarray  # [G]
    ignore_boxes: np.ndarray  # [I, 4]


class PixelSource(Protocol):
    """Where the pixels of a record without a file are."""

    @property
    def checksum(self) -> int: ...

    def pixels(self) -> np.ndarray: ...

    def values(self) -> np.ndarray:
        """Before they are scaled to 8 bits."""


@dataclass(frozen=True, slots=True)
class Record:
    id: ImageId  # as result files name the image
    path: str | None  # None for a caller's own sample, and when only the annotations were read
    height: int
    width: int
    orientation: int  # the EXIF code that turns the stored pixels upright
    objects: Objects  # on the upright image
    pixel_range: PixelRange | None = None  # for more than 8 bits; None scales the image by its own values
    bit_depth: int = 8
    labelled_as_stored: bool = False  # the label file's boxes are on the image without its EXIF rotation
    source: PixelSource | None = None  # of a caller's own sample

    def in_label_frame(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes on the upright image, as the label file would give them."""
        return stored_boxes(
            boxes, self.height, self.width, self.orientation if self.labelled_as_stored else 1
        )

    def learnt(self, with_difficult: bool) -> np.ndarray:
        """Which objects are training targets."""
        objects = self.objects
        return objects.usable & (~objects.crowd if with_difficult else objects.scored)

    def clipped_boxes(self) -> np.ndarray:
        return self.objects.boxes.clip(0, [self.width, self.height] * 2).astype(np.float32)

    def training_boxes(self, with_difficult: bool) -> TrainingBoxes:
        boxes, learnt = self.clipped_boxes(), self.learnt(with_difficult)
        ignored = np.concatenate(
            [boxes[self.objects.usable & ~learnt], self.objects.dont_care], dtype=np.float32
        )
        return TrainingBoxes(boxes[learnt], self.objects.labels[learnt], ignored)


class Split(NamedTuple):
    name: str
    records: list[Record]
    category_ids: list[int]  # for each class, the id that this split's result files use
    trained_on: int | None = 0  # how many of the records the scored weights trained on; None if unknown
    left_out: int = 0  # images taken out of the split, to keep training and scoring apart
    other_ids: tuple[tuple[int, int], ...] = ()  # more ids of merged classes, with the label; -1 if dropped


class Dataset(NamedTuple):
    format: str
    classes: list[str]
    splits: dict[str, Split]  # by use: "train", "val", and in an audit the unused splits by name
    held_out: bool  # whether "val" was drawn from the training split
    problems: list[Problem]
    overrides: tuple[str, ...] = ()  # `key=value` settings that the data decides, and that a run saves
