"""How one image is shown to the network: which window of it, at what size, with which turns and colours.

A sample is decided from the record alone, so a batch's shape is known before any image is decoded.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from frcnn.config.fields import Task
from frcnn.config.input import Augment, Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.reduced import read_reduced
from frcnn.data.loader.tiles import EVERYWHERE, Region, Window, tiles
from frcnn.data.records import Record
from frcnn.structures.geometry import GeometricTransform, Size
from frcnn.structures.instances import Instances

NEAR_AN_OBJECT = 0.5  # the share of training tiles that are placed on an object
MAX_EXACT_PIXELS = 50_000_000  # a larger window is resized in 8 bits, because float32 would fill the memory
MAX_GPU_SHRINK = 16  # CUDA's antialiasing cannot shrink much more, as its filter must fit in shared memory
EXIF_CODE_OF_TURNS = (1, 6, 3, 8)
MIN_REDUCED_PIXELS = 2_000_000  # training decodes a smaller image whole, because that is fast enough


class TransformedSample(NamedTuple):
    """The plan for one input of the network: a window of an image, and what is done to it."""

    record: Record
    window: Window
    size: Size  # the window is resized to this size
    antialias: bool = True
    exact: bool = False  # resize in float32 from the whole image, exactly as an exported model does
    core: Region = EVERYWHERE  # this sample is responsible for the objects that are centred here
    flip: bool = False
    vertical_flip: bool = False
    colors: tuple[float, ...] | None = None  # brightness, contrast and saturation
    seed: int = 0
    corner: Size = (0, 0)  # the top and left of this piece in its mosaic
    others: tuple["TransformedSample", ...] = ()  # the other pieces of its mosaic
    turns: int = 0  # the whole mosaic is then turned clockwise by this many quarter turns
    degrees: float = 0  # and is at last rotated clockwise about its centre, keeping its size

    @property
    def pieces(self) -> tuple["TransformedSample", ...]:
        """All pieces of the mosaic, or only this sample if it is not a mosaic."""
        return self, *self.others

    @property
    def extent(self) -> Size:
        """The size of the whole mosaic, after its quarter turns."""
        height, width = (max(each.corner[axis] + each.size[axis] for each in self.pieces) for axis in (0, 1))
        return (width, height) if self.turns % 2 else (height, width)

    @property
    def crop(self) -> GeometricTransform:
        """The transform from the image's pixels to the sample's, before any flip."""
        return GeometricTransform.crop_and_resize(self.window, self.size)

    @property
    def into_mosaic(self) -> GeometricTransform:
        """The transform that flips this piece after its `crop`, and puts it in its place in the mosaic."""
        flip = GeometricTransform.flip(self.size, self.flip, self.vertical_flip)
        return flip.then(GeometricTransform(offset=self.corner[::-1]))

    @property
    def turn(self) -> GeometricTransform:
        """The transform that applies the quarter turns and the rotation to the whole mosaic."""
        height, width = self.extent
        turn = GeometricTransform.exif_rotation(EXIF_CODE_OF_TURNS[self.turns], (height, width))
        if not self.degrees:
            return turn
        return turn.then(GeometricTransform.rotation(self.degrees, (width / 2, height / 2)))

    def for_task(self, task: Task) -> "TransformedSample":
        """Return the sample with only those shapes in its records that the task's targets are made from."""
        first, *others = (
            piece._replace(record=piece.record.for_task(task, bool(self.degrees))) for piece in self.pieces
        )
        return first._replace(others=tuple(others))

    def to_image(self, objects: Instances) -> Instances:
        """Return objects that were found in this sample in the pixels of the whole image."""
        return objects.transformed(self.crop.inverse()).clipped(self.window)


def input_size(height: int, width: int, config: Input, factor: float = 1.0) -> Size:
    """Return the size that an image or a tile is resized to. `factor` is the multi-scale factor."""
    wanted: float
    if config.tile is not None:
        wanted, given = config.zoom_in_thousandths, 1000
    elif config.longest / max(height, width) < config.short_side / min(height, width):
        wanted, given = config.longest, max(height, width)
    else:
        wanted, given = config.short_side, min(height, width)
    if config.resize == "torchvision":
        new_height, new_width = (int(side * (factor * (wanted / given))) for side in (height, width))
    else:  # multiplying before dividing makes x.5 round the same way as in an exported graph
        new_height, new_width = (round(side * wanted * factor / given) for side in (height, width))
    return max(1, new_height), max(1, new_width)


def inference_samples(records: Iterable[Record], config: Input) -> list[TransformedSample]:
    """Return the samples to run inference on: one for each image, or one for each of its tiles."""
    samples = []
    for record in records:
        for window, core in tiles(record.height, record.width, config):
            size = input_size(window[3] - window[1], window[2] - window[0], config)
            samples.append(
                TransformedSample(record, window, size, config.resize == "antialias", exact=True, core=core)
            )
    return samples


def random_mosaic(
    records: Sequence[Record], config: Input, augment: Augment, factor: float, rng: np.random.Generator
) -> TransformedSample:
    """Return crops of four images that meet at a random point, within the first image's input size."""
    sides = np.minimum((records[0].height, records[0].width), config.tile or np.inf).astype(int).tolist()
    size = np.array(input_size(sides[0], sides[1], config, factor)).clip(min=2)
    centre = (size * rng.uniform(0.25, 0.75, 2)).astype(int).clip(min=1)
    pieces = []
    for record, after in zip(records, ((0, 0), (0, 1), (1, 0), (1, 1)), strict=True):
        piece = random_sample(record, config, augment, factor, rng, np.where(after, size - centre, centre))
        top, left = np.where(after, centre, centre - piece.size).tolist()
        pieces.append(piece._replace(corner=(top, left)))
    return pieces[0]._replace(others=tuple(pieces[1:]))


def random_sample(
    record: Record,
    config: Input,
    augment: Augment,
    factor: float,
    rng: np.random.Generator,
    room: np.ndarray | None = None,
) -> TransformedSample:
    """Return a training sample with a random zoom, crop, flips and colours.

    A zoom above 1 crops the image and keeps the usual input size. A zoom below 1 makes the input smaller.
    `room` is the height and width of a mosaic's corner, which the image is cropped to fit.
    """
    zoom = rng.uniform(*augment.scale_jitter) if augment.scale_jitter else 1.0
    whole = np.array([record.width, record.height])
    usual = whole.clip(max=config.tile) if config.tile else whole
    full_size = np.array(input_size(int(usual[1]), int(usual[0]), config, factor))
    shown = 1 if room is None else (room / full_size)[::-1]  # as a share of the usual input size
    sides = (usual * shown / zoom).round().clip(1, whole).astype(int)
    height, width = (
        (full_size * (sides * zoom / usual).clip(max=shown)[::-1]).round().clip(1).astype(int).tolist()
    )
    left, top = (
        _tile_corner(record, sides, rng) if config.tile else rng.integers((whole - sides + 1)[::-1])[::-1]
    ).tolist()
    jitter = augment.color_jitter
    return TransformedSample(
        record,
        (left, top, left + int(sides[0]), top + int(sides[1])),
        (height, width),
        config.resize == "antialias",
        flip=bool(rng.random() < augment.flip),
        vertical_flip=bool(rng.random() < augment.vertical_flip),
        colors=tuple(rng.uniform(1 - jitter, 1 + jitter, 3).tolist()) if jitter else None,
        seed=int(rng.integers(1 << 32)),
    )


def _tile_corner(record: Record, sides: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the left and top of a random training tile, which lies inside the image.

    Some tiles are placed on an object, because most of a large image may be empty.
    """
    whole, objects = np.array([record.width, record.height]), record.objects.boxes[record.learnt(False)]
    centre = rng.uniform(0, whole)
    if len(objects) and rng.random() < NEAR_AN_OBJECT:
        box = rng.choice(objects)
        room = (sides - (box[2:] - box[:2])).clip(min=0)
        centre = (box[:2] + box[2:]) / 2 + room * rng.uniform(-0.5, 0.5, 2)
    return (centre - sides / 2).round().clip(0, whole - sides).astype(int)


def sample_pixels(
    sample: TransformedSample, pixels: np.ndarray, device: torch.device | None = None
) -> Tensor:
    """Return the sample's image `[h, w, 3]`, from 0 to 255, given the `pixels` of the whole image.

    An exact sample is resized on `device`.
    """
    x1, y1, x2, y2 = sample.window
    image = torch.from_numpy(pixels[y1:y2, x1:x2]).permute(2, 0, 1)
    if sample.exact and image[0].numel() <= MAX_EXACT_PIXELS:
        is_mild = max(image.shape[1] / sample.size[0], image.shape[2] / sample.size[1]) <= MAX_GPU_SHRINK
        image = image.to(device if is_mild else None).float()
    return _flip_and_recolor(sample, transforms.resize(image, list(sample.size), antialias=sample.antialias))


def read_sample_pixels(sample: TransformedSample) -> Tensor:
    """Read the sample's image `[h, w, 3]`. Training decodes only what it needs of a large JPEG."""
    record, (x1, y1, x2, y2), (height, width) = sample.record, sample.window, sample.size
    if sample.exact or record.height * record.width < MIN_REDUCED_PIXELS:
        return sample_pixels(sample, record_pixels(record))
    # Reduced decoding averages pixels, so it can only be part of an antialiased resize.
    shrink = min((y2 - y1) / height, (x2 - x1) / width) if sample.antialias else 1
    image = read_reduced(record, shrink, sample.window)
    if image.placement.area_factor == 1:
        x1, y1, x2, y2 = image.placement.move_boxes(np.array(sample.window)).astype(int).tolist()
        return sample_pixels(sample._replace(window=(x1, y1, x2, y2)), image.pixels)
    resized = image.resize(sample.window, sample.size)
    return _flip_and_recolor(sample, torch.from_numpy(resized).permute(2, 0, 1))


def _flip_and_recolor(sample: TransformedSample, image: Tensor) -> Tensor:
    """Apply the sample's flips and colour changes to `image` `[3, h, w]`, and return it as `[h, w, 3]`."""
    if sample.flip:
        image = transforms.horizontal_flip(image)
    if sample.vertical_flip:
        image = transforms.vertical_flip(image)
    if sample.colors:
        brightness, contrast, saturation = sample.colors
        image = transforms.adjust_brightness(image, brightness)
        image = transforms.adjust_saturation(transforms.adjust_contrast(image, contrast), saturation)
    return image.permute(1, 2, 0)


def turned_pixels(sample: TransformedSample, mosaic: Tensor) -> Tensor:
    """Return the `mosaic` `[h, w, 3]` after the sample's `turn`. A rotation leaves black corners."""
    if not sample.degrees:
        return mosaic.rot90(-sample.turns)
    # OpenCV puts a pixel's centre at whole coordinates.
    to_centres = GeometricTransform(offset=(0.5, 0.5))
    matrix = to_centres.then(sample.turn).then(to_centres.inverse()).matrix[:2]
    return torch.from_numpy(cv2.warpAffine(mosaic.numpy(), matrix, sample.extent[::-1]))
