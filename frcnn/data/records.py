"""The types that hold a dataset in memory, whatever format it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from frcnn.config.fields import Task
from frcnn.data.images.pixels import PixelRange
from frcnn.data.problems import Problem
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.structures.outlines import object_corners

ImageId = int | str
Box = tuple[float, float, float, float]


class PixelSource(Protocol):
    """The provider of the pixels of a record that has no image file."""

    @property
    def checksum(self) -> int: ...

    def pixels(self) -> np.ndarray:
        """Return the image as `[H, W, 3]` uint8 RGB."""

    def values(self) -> np.ndarray:
        """Return the image in its own type and range, without scaling it to 8 bits."""


@dataclass(frozen=True, slots=True)
class Record:
    """One image with its labelled objects. The pixels are read only when they are needed."""

    id: ImageId  # how result files refer to the image
    path: str | None  # None for a caller's own sample, and when only the annotations were read
    height: int
    width: int
    orientation: int  # the EXIF code that turns the stored pixels upright
    objects: Instances  # on the upright image
    pixel_range: PixelRange | None = None  # for more than 8 bits; None scales the image by its own values
    bit_depth: int = 8
    labelled_as_stored: bool = False  # the label file's boxes are on the image without its EXIF rotation
    source: PixelSource | None = None  # provides the pixels of a caller's own sample

    @property
    def from_label_frame(self) -> GeometricTransform:
        """The transform from the coordinates of the label file to those of the upright image."""
        orientation = self.orientation if self.labelled_as_stored else 1
        return GeometricTransform.exif_rotation(orientation, (self.height, self.width))

    def for_task(self, task: Task, rotates: bool = False) -> "Record":
        """Return the record with only what the task's targets are made from: boxes, shapes or corners.

        With `rotates`, upright boxes keep their shapes too, because a rotated shape gives a tighter box.
        """
        objects = self.objects
        corners = object_corners(objects) if task == "rotated" else None
        shapes = objects.shapes if task == "masks" or (task == "boxes" and rotates) else None
        if corners is objects.corners and shapes is objects.shapes:
            return self
        return replace(self, objects=objects.replace(shapes=shapes, corners=corners))

    def learnt(self, with_difficult: bool) -> np.ndarray:
        """Return a mask `[N]` of the objects that are training targets."""
        objects = self.objects
        return objects.usable & (~objects.crowd if with_difficult else objects.scored)

    def clipped_boxes(self) -> np.ndarray:
        """Return the boxes of all objects, cut to the image, as float32."""
        return self.objects.boxes.clip(0, [self.width, self.height] * 2).astype(np.float32)

    def training_objects(self, with_difficult: bool) -> Instances:
        """Return the objects to train on, cut to the image. Other usable objects become ignored regions."""
        boxes, learnt = self.clipped_boxes(), self.learnt(with_difficult)
        ignored = np.concatenate(
            [boxes[self.objects.usable & ~learnt], self.objects.ignore_boxes], dtype=np.float32
        )
        return self.objects[learnt].replace(boxes=boxes[learnt], ignore_boxes=ignored)


class Split(NamedTuple):
    """A named set of images, such as the training images."""

    name: str
    records: list[Record]
    category_ids: list[int]  # for each class, the id that this split's result files use
    trained_on: int | None = 0  # how many of the records the scored weights trained on; None if unknown
    left_out: int = 0  # how many images were removed from the split, to keep training and scoring apart
    # The category ids of merged and dropped classes, each with its label. A dropped class has the label -1.
    other_ids: tuple[tuple[int, int], ...] = ()
    # The records that look like a training image without being a copy of one. None if that is unknown.
    similar_ids: frozenset[ImageId] | None = frozenset()


class Dataset(NamedTuple):
    """The classes and splits of a dataset, with the problems that were found while reading it."""

    format: str
    classes: list[str]
    splits: dict[str, Split]  # by use: "train", "val", and in an audit the unused splits by name
    held_out: bool  # whether "val" was drawn from the training split
    problems: list[Problem]
    # The config values that the data decides, by dotted key. A run saves them in its config.
    settings: Mapping[str, Any] = {}
    # Each image that was left out of training, with the validation image that it is a copy of.
    copies: tuple[tuple[str, str], ...] = ()
    hint: str = ""  # a sentence for the user if the labels have shapes that another task would learn
