"""Converting between a caller's samples and the records that training and scoring use."""

import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch

from frcnn.config.fields import Task
from frcnn.config.input import Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.pictures import as_pixels, as_values
from frcnn.data.records import Record
from frcnn.data.sample_objects import objects_of
from frcnn.data.samples import Sample, Transform
from frcnn.structures.geometry import box_corners
from frcnn.structures.instances import Instances
from frcnn.structures.masks import pixel_window, rasterise
from frcnn.structures.outlines import object_corners
from frcnn.structures.shapes import Corners, shape_column
from frcnn.utils.errors import UserError


@dataclass(frozen=True)
class RecordSamples(Sequence[Sample]):
    """A view of records as samples. Each image is decoded when its sample is indexed."""

    records: Sequence[Record]
    with_difficult: bool
    task: Task

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<{len(self)} samples>"

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "RecordSamples": ...

    def __getitem__(self, index: int | slice) -> "Sample | RecordSamples":
        if isinstance(index, slice):
            return replace(self, records=self.records[index])
        return as_sample(self.records[index], self.with_difficult, self.task)


@dataclass(frozen=True)
class SampleSource:
    """One item of a caller's sequence, which is read again whenever its pixels are needed."""

    samples: Sequence[Sample]
    index: int
    name: str  # what messages call the sequence, such as "train"
    num_classes: int
    config: Input
    task: Task
    checksum: int = 0  # a CRC of the item's pixels

    def __getstate__(self) -> dict[str, Any]:
        """Leave the sequence out when pickling. It may be large, and the loader's workers already have it."""
        return vars(self) | {"samples": ()}

    def record(self, seeds: Sequence[int]) -> Record:
        """Read the item and return it with its pixels. `seeds` fix any augmentation that the dataset does."""
        with seeded(seeds):
            sample = self.samples[self.index]
        return in_memory(sample, f"{self.name}[{self.index}]", self.num_classes, self.config, self.task)

    def pixels(self) -> np.ndarray:
        return record_pixels(self.record([self.index]))

    def values(self) -> np.ndarray:
        with seeded([self.index]):
            return as_values(self.samples[self.index][0], self.config)


@dataclass(frozen=True)
class Pixels:
    """A `PixelSource` for an image that is already in memory."""

    array: np.ndarray

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.array.data)

    def pixels(self) -> np.ndarray:
        return self.array

    def values(self) -> np.ndarray:
        return self.array


def index_sample(source: SampleSource) -> Record:
    """Return a record of the item's labels and size, which does not keep the pixels in memory."""
    record = source.record([source.index])
    return replace(
        record, id=source.index, source=replace(source, checksum=Pixels(record_pixels(record)).checksum)
    )


def as_sample(record: Record, with_difficult: bool, task: Task) -> Sample:
    """Decode the record's image, and return it with the objects to train on."""
    return _sample(record_pixels(record), record.training_objects(with_difficult), record.path, task)


def _sample(image: np.ndarray, objects: Instances, path: str | None, task: Task) -> Sample:
    """Return a sample with the `masks` or the `corners` that the task has."""
    sample, size = Sample(image, objects.boxes, objects.labels, path), (image.shape[0], image.shape[1])
    if task == "rotated":
        sample.corners = object_corners(objects).astype(np.float32)
    if task == "masks":
        sample.masks = np.zeros((len(objects), *size), bool)  # zeros take no memory until they are written
        for index, shape in enumerate(() if objects.shapes is None else objects.shapes):
            if shape is not None:
                x1, y1, x2, y2 = window = pixel_window(shape, size)
                sample.masks[index, y1:y2, x1:x2] = rasterise(shape, window)
    return sample


def transformed(
    record: Record,
    transform: Transform,
    seeds: Sequence[int],
    with_difficult: bool,
    num_classes: int,
    config: Input,
    task: Task = "boxes",
) -> Record:
    """Apply a caller's transform to the record, and return the result with its pixels in memory.

    The ignored regions are moved by a second call with the same seeds, in which they are the sample's boxes.
    """
    image, objects = record_pixels(record), record.training_objects(with_difficult)
    name = f"The transform's result for {record.path or record.id}"

    def apply(given: Instances) -> Any:
        with seeded(seeds):
            return transform(_sample(image.copy(), given, record.path, task))

    returned = apply(objects)
    result = in_memory(returned, name, num_classes, config, task)
    field = "masks" if task == "masks" else "corners"
    if task != "boxes" and len(result.objects) and getattr(returned, field, None) is None:
        raise UserError(
            f"{name} has no {field}, which task={task} needs. "
            f"Transform sample.{field} too, and return frcnn.Sample(image, boxes, labels, {field}=...)."
        )
    if not len(regions := objects.ignore_boxes):
        return result
    outlines = shape_column([Corners(each) for each in box_corners(regions)])
    ignored = Instances(boxes=regions, labels=np.zeros(len(regions), np.int64), shapes=outlines)
    again = in_memory(apply(ignored), name, num_classes, config)
    if not np.array_equal(record_pixels(again), record_pixels(result)):
        return result  # the transform depends on the boxes, so the ignored regions cannot be placed
    return replace(result, objects=result.objects.replace(ignore_boxes=again.training_objects(True).boxes))


def in_memory(sample: Any, name: str, num_classes: int, config: Input, task: Task = "boxes") -> Record:
    """Check a caller's sample, and return it as a record that holds its pixels. Errors start with `name`."""
    if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Mapping):
        raise UserError(
            f"{name} is an image and a dict, as in torchvision. Return "
            "frcnn.Sample(image, target['boxes'], target['labels'] - 1), because frcnn's labels start at 0."
        )
    if not (isinstance(sample, tuple | list) and len(sample) in (3, 4)):
        raise UserError(f"{name} is a {type(sample).__name__}. Make it frcnn.Sample(image, boxes, labels).")
    sample = sample if isinstance(sample, Sample) else Sample(*sample)
    try:
        values = as_values(sample.image, config)
        pixels = as_pixels(values, config)
        objects = objects_of(sample, (pixels.shape[0], pixels.shape[1]), num_classes, task)
    except (UserError, ValueError, TypeError) as error:
        raise UserError(f"{name}: {error}") from error
    # An ordinary 8-bit picture may also be given as floats, so the type alone does not tell the depth.
    deep = values.dtype != np.uint8 and np.fmax.reduce(values, None) > 255
    return Record(
        name,
        None,
        pixels.shape[0],
        pixels.shape[1],
        1,
        objects,
        bit_depth=16 if deep else 8,
        source=Pixels(pixels),
    )


@contextmanager
def seeded(seeds: Sequence[int]) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch for a caller's code, and restore them after."""
    seed = int(np.random.default_rng([*seeds, 1]).integers(1 << 32))
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
