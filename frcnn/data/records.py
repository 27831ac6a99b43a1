"""The one form that every dataset takes, whatever its format."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from frcnn.data.images.pixels import PixelRange
from frcnn.data.problems import Problem
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances

ImageId = int | str
Box = tuple[float, float, float, float]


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
    objects: Instances  # on the upright image
    pixel_range: PixelRange | None = None  # for more than 8 bits; None scales the image by its own values
    bit_depth: int = 8
    labelled_as_stored: bool = False  # the label file's boxes are on the image without its EXIF rotation
    source: PixelSource | None = None  # of a caller's own sample

    @property
    def from_label_frame(self) -> GeometricTransform:
        """The transform from the coordinates of the label file to those of the upright image."""
        orientation = self.orientation if self.labelled_as_stored else 1
        return GeometricTransform.exif_rotation(orientation, (self.height, self.width))

    def in_label_frame(self, boxes: np.ndarray) -> np.ndarray:
        """Return boxes on the upright image in the coordinates that the label file uses."""
        return self.from_label_frame.inverse().move_boxes(boxes)

    def learnt(self, with_difficult: bool) -> np.ndarray:
        """Which objects are training targets."""
        objects = self.objects
        return objects.usable & (~objects.crowd if with_difficult else objects.scored)

    def clipped_boxes(self) -> np.ndarray:
        return self.objects.boxes.clip(0, [self.width, self.height] * 2).astype(np.float32)

    def training_objects(self, with_difficult: bool) -> Instances:
        """Return the objects to train on, cut to the image. Other usable objects become ignored regions."""
        boxes, learnt = self.clipped_boxes(), self.learnt(with_difficult)
        ignored = np.concatenate(
            [boxes[self.objects.usable & ~learnt], self.objects.ignore_boxes], dtype=np.float32
        )
        return Instances(boxes=boxes[learnt], labels=self.objects.labels[learnt], ignore_boxes=ignored)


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
