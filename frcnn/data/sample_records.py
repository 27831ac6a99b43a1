"""Converting between a caller's samples and the records that training and scoring use."""

import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from frcnn.config.input import Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.pictures import as_pixels, as_values
from frcnn.data.records import Record
from frcnn.data.samples import Sample, Transform
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.utils.errors import UserError


@dataclass(frozen=True)
class RecordSamples(Sequence[Sample]):
    """A view of records as samples. Each image is decoded when its sample is indexed."""

    records: Sequence[Record]
    with_difficult: bool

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
        return as_sample(self.records[index], self.with_difficult)


@dataclass(frozen=True)
class SampleSource:
    """One item of a caller's sequence, which is read again whenever its pixels are needed."""

    samples: Sequence[Sample]
    index: int
    name: str  # what messages call the sequence, such as "train"
    num_classes: int
    config: Input
    checksum: int = 0  # a CRC of the item's pixels

    def __getstate__(self) -> dict[str, Any]:
        """Leave the sequence out when pickling. It may be large, and the loader's workers already have it."""
        return vars(self) | {"samples": ()}

    def record(self, seeds: Sequence[int]) -> Record:
        """Read the item and return it with its pixels. `seeds` fix any augmentation that the dataset does."""
        with seeded(seeds):
            sample = self.samples[self.index]
        return in_memory(sample, f"{self.name}[{self.index}]", self.num_classes, self.config)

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


def as_sample(record: Record, with_difficult: bool) -> Sample:
    """Decode the record's image, and return it with the objects to train on."""
    objects = record.training_objects(with_difficult)
    return Sample(record_pixels(record), objects.boxes, objects.labels, record.path)


def transformed(
    record: Record,
    transform: Transform,
    seeds: Sequence[int],
    with_difficult: bool,
    num_classes: int,
    config: Input,
) -> Record:
    """Apply a caller's transform to the record, and return the result with its pixels in memory.

    The ignored regions are moved by a second call with the same seeds, in which they are the sample's boxes.
    """
    sample, ignored = as_sample(record, with_difficult), record.training_objects(with_difficult).ignore_boxes

    def apply(boxes: np.ndarray, labels: np.ndarray) -> Record:
        with seeded(seeds):
            result = transform(Sample(sample.image.copy(), boxes, labels, sample.path))
        return in_memory(
            result, f"The transform's result for {record.path or record.id}", num_classes, config
        )

    result = apply(sample.boxes, sample.labels)
    if not len(ignored):
        return result
    again = apply(ignored, np.zeros(len(ignored), np.int64))
    if not np.array_equal(record_pixels(again), record_pixels(result)):
        return result  # the transform depends on the boxes, so the ignored regions cannot be placed
    return replace(result, objects=result.objects.replace(ignore_boxes=again.training_objects(True).boxes))


def in_memory(sample: Any, name: str, num_classes: int, config: Input) -> Record:
    """Check a caller's sample, and return it as a record that holds its pixels. Errors start with `name`."""
    if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Mapping):
        raise UserError(
            f"{name} is an image and a dict, as in torchvision. Return "
            "frcnn.Sample(image, target['boxes'], target['labels'] - 1), because frcnn's labels start at 0."
        )
    if not (isinstance(sample, tuple | list) and len(sample) in (3, 4)):
        raise UserError(f"{name} is a {type(sample).__name__}. Make it frcnn.Sample(image, boxes, labels).")
    sample = Sample(*sample)
    try:
        values = as_values(sample.image, config)
        pixels = as_pixels(values, config)
        objects = _objects(sample.boxes, sample.labels, pixels.shape[1::-1], num_classes)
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


def _objects(boxes: Any, labels: Any, size: Sequence[int], num_classes: int) -> Instances:
    """Check a sample's boxes and labels, and return them as objects. `size` is the width and the height."""
    if isinstance(boxes, BoundingBoxes):  # torchvision's type, which states its format
        boxes = convert_bounding_box_format(boxes, new_format=BoundingBoxFormat.XYXY)
    boxes, labels = (
        each.numpy(force=True) if isinstance(each, torch.Tensor) else np.asarray(each)
        for each in (boxes, labels)
    )
    if boxes.size == labels.size == 0:
        return NO_OBJECTS
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        raise ValueError(
            f"boxes must be [N, 4] and labels [N], not {list(boxes.shape)} and {list(labels.shape)}."
        )
    if labels.dtype.kind not in "uif" or not np.isin(labels, np.arange(num_classes)).all():
        raise ValueError(
            f"labels must be indices into the classes, 0 to {num_classes - 1}, not {np.unique(labels)}."
        )
    boxes = boxes.astype(np.float64)
    sides = boxes[:, 2:] - boxes[:, :2]
    if not np.isfinite(boxes).all() or (sides < 0).any():
        raise ValueError(
            "boxes must be finite x1, y1, x2, y2, with x1 <= x2 and y1 <= y2. "
            "If yours are x, y, width, height, convert them."
        )
    if boxes.max() <= 1 < min(size) and sides.all(1).any() and boxes.min() >= 0:
        raise ValueError("boxes must be in pixels. Multiply fractions by the image's width and height.")
    inside = boxes.clip(0, [*size] * 2)
    usable = (inside[:, 2:] > inside[:, :2]).all(1)
    return Instances.labelled(boxes, labels.astype(np.int64), usable=usable)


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
