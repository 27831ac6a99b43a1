"""Making a record from an image's labels. Faults are reported, and repaired where their meaning is clear."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frcnn.config import Config
from frcnn.config.data import DataSection
from frcnn.data.formats.entries import ImageEntry, Label, missing_image
from frcnn.data.images.decoding import REPLACE, Header, read_header
from frcnn.data.labels.shapes import checked_shapes, keeps_shapes, with_mask_areas, with_rectangles
from frcnn.data.problems import BadFile, Problem, counted
from frcnn.data.records import Box, Dataset, Record
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.structures.shapes import shape_column

SIZE_CHOICES = (
    "If the boxes were drawn on the images as they are now, set data.on_size_mismatch=keep. "
    "If the images were resized after labelling, set data.on_size_mismatch=rescale."
)
OUTSIDE_CHOICES = "Check that the labels belong to this image, or set data.on_outside=clip."
ROUNDING = 0.01  # the error, in pixels, that rounding a written number may cause
TURNED = "The image is used upright, and its boxes were rotated with it."
NOT_TRAINED = "The box is left out of training."


class LabelFrame(NamedTuple):
    """The coordinates that an image's labels were drawn in."""

    height: int
    width: int
    scale: tuple[float, float] = (1, 1)  # for x and y, from the labels' units to pixels
    as_stored: bool = False  # without the EXIF rotation


def make_record(
    entry: ImageEntry,
    classes: Mapping[str, int],
    config: Config,
    open_images: bool,
    problems: list[Problem],
) -> Record | None:
    """Return the record of an entry, or None if the entry is left out or its image cannot be used.

    `classes` gives the index of each class name. Faults and repairs are added to `problems`.
    """
    if entry.labels is None:
        if (config.data.on_unlabelled or ("background" if entry.normalised else "skip")) == "skip":
            action = "It was left out. If such images hold no objects, set data.on_unlabelled=background."
            problems.append(Problem(entry.source, "has no label file", action))
            return None
        action = "It is used as background. If such images are not labelled yet, set data.on_unlabelled=skip."
        problems.append(Problem(entry.source, "has no label file", action))
    if entry.image is None and (open_images or entry.normalised):
        problems.append(missing_image(entry.source, "no image matches these labels", config.data))
        return None

    try:
        header = read_header(entry.image) if entry.image and (open_images or not entry.size) else None
    except BadFile as error:
        problems.append(error.at(entry.image or entry.source))
        return None
    frame = _frame(entry, header, config.data, problems)
    if frame is None:
        return None
    objects = _objects(entry, frame, classes, config, problems)
    if header is None:
        return Record(entry.id, entry.image, frame.height, frame.width, 1, objects)
    record = Record(
        entry.id,
        entry.image,
        header.height,
        header.width,
        header.orientation,
        objects,
        bit_depth=header.bit_depth,
    )
    record = _turned(record) if frame.as_stored else record
    if header.unused_bands:
        cause = f"has {counted(header.unused_bands, 'band')} more than a grey or RGB image"
        problems.append(
            Problem(
                str(entry.image),
                cause,
                "Only the first three bands are used, or the first band if there are two.",
            )
        )
    if header.missing:
        boxes = record.objects.boxes
        overlap = np.minimum(boxes[:, 2:], header.missing[2:]) - np.maximum(boxes[:, :2], header.missing[:2])
        if (overlap > 0).all(axis=1).any():
            problems.append(
                Problem(str(entry.image), "is cut short, and lacks labelled pixels", REPLACE, fatal=True)
            )
            return None
        problems.append(
            Problem(str(entry.image), "lacks its end", "It is used, because no labelled pixel is missing.")
        )
    return record


def with_one_label_frame(dataset: Dataset) -> Dataset:
    """Return the dataset with all labels rotated upright, if its labelling tool ignored EXIF rotation.

    The image size in a label file reveals this only for a non-square image that is rotated by 90 degrees. If
    all such images were labelled without their rotation, the same is assumed for every other rotated image.
    """

    def size_tells(record: Record) -> bool:
        return record.orientation >= 5 and record.height != record.width

    records = [record for split in dataset.splits.values() for record in split.records]
    if {record.labelled_as_stored for record in records if size_tells(record)} != {True}:
        return dataset
    splits, problems = {}, list(dataset.problems)
    for use, split in dataset.splits.items():
        splits[use] = split._replace(records=list(split.records))
        for index, record in enumerate(split.records):
            if record.orientation != 1 and not size_tells(record):
                splits[use].records[index] = _turned(record)
                cause = "seems to be labelled without its EXIF rotation, like the other images"
                problems.append(Problem(str(record.path), cause, TURNED))
    return dataset._replace(splits=splits, problems=problems)


def _turned(record: Record) -> Record:
    """Return the record with its objects turned upright, for labels made without the EXIF rotation."""
    record = replace(record, labelled_as_stored=True)
    return replace(record, objects=record.objects.transformed(record.from_label_frame))


def _extent(entry: ImageEntry) -> tuple[int, int]:
    """Return the smallest height and width that hold all of the boxes."""
    boxes = np.array([label.box for label in entry.labels or ()] + [(1, 1, 1, 1)])
    return int(np.ceil(boxes[:, 1::2].max())), int(np.ceil(boxes[:, 0::2].max()))


def _frame(
    entry: ImageEntry, header: Header | None, config: DataSection, problems: list[Problem]
) -> LabelFrame | None:
    """Return the coordinates that the entry's labels are in, or None if the user has to decide that."""
    if header is None:
        if entry.size is None:
            action = "The image is taken to be just large enough to hold its boxes."
            problems.append(Problem(entry.source, "records no image size", action, minor=True))
        return LabelFrame(*entry.size or _extent(entry))
    upright = header.height, header.width
    if entry.normalised:
        return LabelFrame(*upright, scale=upright[::-1])
    if header.orientation >= 5 and entry.size != upright:
        extent = np.array(_extent(entry))
        fits_only_as_stored = (extent <= upright[::-1]).all() and (extent > np.add(upright, 2)).any()
        if entry.size == upright[::-1] or (entry.size is None and fits_only_as_stored):
            problems.append(Problem(entry.source, "was labelled without the image's EXIF rotation", TURNED))
            return LabelFrame(header.width, header.height, as_stored=True)
    if entry.size is None or entry.size == upright:
        return LabelFrame(*upright)

    height, width = entry.size
    cause = f"records the size {width}×{height}, but the image is {header.width}×{header.height}"
    if config.on_size_mismatch == "stop":
        problems.append(Problem(entry.source, cause, SIZE_CHOICES, fatal=True))
        return None
    if config.on_size_mismatch == "keep":
        problems.append(Problem(entry.source, cause, "The boxes were kept as written."))
        return LabelFrame(*upright)
    problems.append(Problem(entry.source, cause, "The boxes were rescaled to the image."))
    return LabelFrame(*upright, scale=(header.width / width, header.height / height))


def _objects(
    entry: ImageEntry,
    image: LabelFrame,
    classes: Mapping[str, int],
    config: Config,
    problems: list[Problem],
) -> Instances:
    """Return the entry's objects in pixels. Boxes that cannot be trained on are marked as not usable."""
    scale_x, scale_y = image.scale
    in_units = round(image.height / scale_y), round(image.width / scale_x)
    labels = [label for label in checked_shapes(entry, in_units, config, problems) if not label.ignored]
    has_shapes = keeps_shapes(config) and any(label.shape for label in labels)
    regions = [label.box for label in entry.labels or () if label.ignored]
    if config.data.on_crowd == "object":
        labels = [label._replace(crowd=False) for label in labels]
    boxes: list[Box] = []
    areas, usable = [], []
    seen: set[tuple[str, Box, bool, bool, bytes]] = set()

    def report(label: Label, cause: str, action: str, fatal: bool = False, minor: bool = False) -> None:
        where = ", ".join(f"{value:.6g}" for value in boxes[-1])
        problems.append(
            Problem(entry.source, f"the '{label.name}' box ({where}) {cause}", action, fatal, minor)
        )

    for label in labels:
        x1, y1, x2, y2 = label.box
        if swapped := x1 > x2 or y1 > y2:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        box = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        boxes.append(box)
        if swapped:
            report(label, "has swapped corners", "The corners were put in order.", minor=True)
        x1, y1, x2, y2 = box
        area = (x2 - x1) * (y2 - y1)
        areas.append(label.area * scale_x * scale_y if label.area and label.area > 0 else area)
        inside, overshoot = area, max(-x1, -y1, x2 - image.width, y2 - image.height)
        if overshoot > 0:
            inside = max(0, min(x2, image.width) - max(x1, 0)) * max(0, min(y2, image.height) - max(y1, 0))
        outline = label.shape.as_bytes() if label.shape and config.task != "boxes" else b""
        key = (label.name, box, label.difficult, label.crowd, outline)
        is_point = (
            x2 - x1 < 1 + ROUNDING and y2 - y1 < 1 + ROUNDING
        )  # a stray click is one pixel large in VOC
        usable.append(inside > 0 and not is_point and key not in seen)

        if area == 0 or is_point:
            report(label, "is a single point" if is_point else "has no area", NOT_TRAINED)
        elif key in seen:
            report(label, "is an exact duplicate", "The box is trained on once.", minor=True)
        elif inside < area / 2 and overshoot > 2 and config.data.on_outside == "stop":
            report(
                label,
                f"lies mostly outside the {image.width}×{image.height} image",
                OUTSIDE_CHOICES,
                fatal=True,
            )
        elif inside == 0:
            report(label, "lies wholly outside the image", NOT_TRAINED)
        elif overshoot > 1 + ROUNDING:
            report(
                label,
                f"reaches {overshoot:.3g} px outside the image",
                "The box is clipped for training.",
                minor=True,
            )
        seen.add(key)

    objects = Instances(
        boxes=np.array(boxes, np.float64).reshape(-1, 4),
        labels=np.array([classes[label.name] for label in labels], np.int64),
        areas=np.array(areas, np.float64),
        difficult=np.array([label.difficult for label in labels], bool),
        crowd=np.array([label.crowd for label in labels], bool),
        usable=np.array(usable, bool),
    )
    if has_shapes:
        shapes = [label.shape for label in labels]
        if image.scale != (1, 1):
            to_pixels = GeometricTransform(scale=image.scale)
            shapes = [shape and shape.transformed(to_pixels) for shape in shapes]
        objects = objects.replace(shapes=shape_column(shapes))
    if config.task == "masks":
        objects = with_mask_areas(objects, np.array([not label.area for label in labels]), image[:2])
    elif config.task == "rotated":
        objects = with_rectangles(objects)
        for index in np.flatnonzero(objects.usable != usable):
            cause = f"the corners of the '{labels[index].name}' object {index + 1} lie on one line"
            problems.append(Problem(entry.source, cause, NOT_TRAINED))
    if regions:
        corners = np.sort(np.reshape(regions, (-1, 2, 2)), axis=1)
        objects = objects.replace(ignore_boxes=corners.reshape(-1, 4) * np.array(image.scale * 2, np.float64))
    return objects
