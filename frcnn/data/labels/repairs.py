"""From labels as written to records: what has one meaning is repaired, and the rest is reported."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frcnn.config.data import DataSection
from frcnn.data.formats.entries import ImageEntry, Label
from frcnn.data.formats.shapes import DONT_CARE
from frcnn.data.images.decoding import REPLACE, Header, read_header
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box, Dataset, Record
from frcnn.structures.instances import Instances

SIZE_CHOICES = (
    "If the boxes were drawn on the images as they are now, set data.on_size_mismatch=keep. "
    "If the images were resized after labelling, set data.on_size_mismatch=rescale."
)
OUTSIDE_CHOICES = "Check that the labels belong to this image, or set data.on_outside=clip."
MISSING_CHOICES = "Add the image, or give it the labels' name, or set data.on_missing_image=skip."
ROUNDING = 0.01  # pixels of overshoot that are only the rounding of a written number
TURNED = "The boxes were turned with the image, which is used upright."


class Frame(NamedTuple):
    """The image as its labeller saw it."""

    height: int
    width: int
    scale: tuple[float, float] = (1, 1)  # for x and y, from the labels' units to pixels
    as_stored: bool = False  # without the EXIF rotation


def make_record(
    entry: ImageEntry,
    classes: Mapping[str, int],
    config: DataSection,
    open_images: bool,
    problems: list[Problem],
) -> Record | None:
    """Adds what it finds to `problems`. None when the entry is left out or has a fatal problem."""
    if entry.labels is None:
        if (config.on_unlabelled or ("background" if entry.normalised else "skip")) == "skip":
            action = "Left out. If such images hold no objects, set data.on_unlabelled=background."
            problems.append(Problem(entry.source, "has no label file", action))
            return None
        action = "Used as background. If such images are not labelled yet, set data.on_unlabelled=skip."
        problems.append(Problem(entry.source, "has no label file", action))
    if entry.image is None and (open_images or entry.normalised):
        fatal = config.on_missing_image == "stop"
        action = MISSING_CHOICES if fatal else "Left out, as data.on_missing_image says."
        problems.append(Problem(entry.source, "no image matches these labels", action, fatal))
        return None

    try:
        header = read_header(entry.image) if entry.image and (open_images or not entry.size) else None
    except BadFile as error:
        problems.append(error.at(entry.image or entry.source))
        return None
    frame = _frame(entry, header, config, problems)
    if frame is None:
        return None
    objects = _objects(entry, frame, classes, config, problems)
    if header is None:
        return Record(entry.id, entry.image, frame.height, frame.width, 1, objects)
    record = Record(entry.id, entry.image, *header[:3], objects, bit_depth=header.bit_depth)
    record = _turned(record) if frame.as_stored else record
    if header.unused_bands:
        cause = f"has {header.unused_bands} band{'s' * (header.unused_bands > 1)} beyond grey or RGB"
        problems.append(Problem(str(entry.image), cause, "The first three are used, or of two the first."))
    if header.missing:
        boxes = record.objects.boxes
        overlap = np.minimum(boxes[:, 2:], header.missing[2:]) - np.maximum(boxes[:, :2], header.missing[:2])
        if (overlap > 0).all(axis=1).any():
            problems.append(
                Problem(str(entry.image), "is cut short, and lacks labelled pixels", REPLACE, True)
            )
            return None
        problems.append(Problem(str(entry.image), "lacks its end", "Used, as no labelled pixel is missing."))
    return record


def with_one_label_frame(dataset: Dataset) -> Dataset:
    """A size cannot show whether a half turn, or a square's turn, was applied. The other images can."""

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
                cause = "is taken as labelled without its EXIF rotation, as the other images were"
                problems.append(Problem(str(record.path), cause, TURNED))
    return dataset._replace(splits=splits, problems=problems)


def _turned(record: Record) -> Record:
    """Return the record with its objects turned upright, for labels made without the EXIF rotation."""
    record = replace(record, labelled_as_stored=True)
    return replace(record, objects=record.objects.transformed(record.from_label_frame))


def _extent(entry: ImageEntry) -> tuple[int, int]:
    """The least height and width that hold the boxes."""
    boxes = np.array([label.box for label in entry.labels or ()] + [(1, 1, 1, 1)])
    return int(np.ceil(boxes[:, 1::2].max())), int(np.ceil(boxes[:, 0::2].max()))


def _frame(
    entry: ImageEntry, header: Header | None, config: DataSection, problems: list[Problem]
) -> Frame | None:
    if header is None:
        if entry.size is None:
            action = "The boxes' extent stands in for the image."
            problems.append(Problem(entry.source, "records no size", action))
        return Frame(*entry.size or _extent(entry))
    upright = header.height, header.width
    if entry.normalised:
        return Frame(*upright, scale=upright[::-1])
    if header.orientation >= 5 and entry.size != upright:
        extent = np.array(_extent(entry))
        fits_only_as_stored = (extent <= upright[::-1]).all() and (extent > np.add(upright, 2)).any()
        if entry.size == upright[::-1] or (entry.size is None and fits_only_as_stored):
            problems.append(Problem(entry.source, "was labelled without the image's EXIF rotation", TURNED))
            return Frame(header.width, header.height, as_stored=True)
    if entry.size is None or entry.size == upright:
        return Frame(*upright)

    height, width = entry.size
    cause = f"records the size {width}×{height}, but the image is {header.width}×{header.height}"
    if config.on_size_mismatch == "stop":
        problems.append(Problem(entry.source, cause, SIZE_CHOICES, fatal=True))
        return None
    if config.on_size_mismatch == "keep":
        problems.append(Problem(entry.source, cause, "The boxes were kept as written."))
        return Frame(*upright)
    problems.append(Problem(entry.source, cause, "The boxes were rescaled to the image."))
    return Frame(*upright, scale=(header.width / width, header.height / height))


def _objects(
    entry: ImageEntry,
    image: Frame,
    classes: Mapping[str, int],
    config: DataSection,
    problems: list[Problem],
) -> Instances:
    labels = [label for label in entry.labels or () if label.shape != DONT_CARE]
    regions = [label.box for label in entry.labels or () if label.shape == DONT_CARE]
    if config.on_crowd == "object":
        labels = [label._replace(crowd=False) for label in labels]
    scale_x, scale_y = image.scale
    boxes: list[Box] = []
    areas, usable = [], []
    seen: set[tuple[str, Box, bool, bool]] = set()

    def report(label: Label, cause: str, action: str, fatal: bool = False) -> None:
        where = ", ".join(f"{value:.6g}" for value in boxes[-1])
        problems.append(Problem(entry.source, f"the '{label.name}' box ({where}) {cause}", action, fatal))

    for label in labels:
        x1, y1, x2, y2 = label.box
        if swapped := x1 > x2 or y1 > y2:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        box = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        boxes.append(box)
        if swapped:
            report(label, "has swapped corners", "The corners were put in order.")
        x1, y1, x2, y2 = box
        area = (x2 - x1) * (y2 - y1)
        areas.append(label.area * scale_x * scale_y if label.area and label.area > 0 else area)
        inside, overshoot = area, max(-x1, -y1, x2 - image.width, y2 - image.height)
        if overshoot > 0:
            inside = max(0, min(x2, image.width) - max(x1, 0)) * max(0, min(y2, image.height) - max(y1, 0))
        key = (label.name, box, label.difficult, label.crowd)
        is_point = x2 - x1 < 1 + ROUNDING and y2 - y1 < 1 + ROUNDING  # as a stray click is in VOC's pixels
        usable.append(inside > 0 and not is_point and key not in seen)

        if area == 0 or is_point:
            report(label, "is a single point" if is_point else "has no area", "Left out of training.")
        elif key in seen:
            report(label, "is an exact duplicate", "Trained on once.")
        elif inside < area / 2 and overshoot > 2 and config.on_outside == "stop":
            report(
                label, f"lies mostly outside the {image.width}×{image.height} image", OUTSIDE_CHOICES, True
            )
        elif inside == 0:
            report(label, "lies wholly outside the image", "Left out of training.")
        elif overshoot > ROUNDING:
            report(label, f"reaches {overshoot:.3g} px outside the image", "Clipped for training.")
        seen.add(key)

    objects = Instances(
        boxes=np.array(boxes, np.float64).reshape(-1, 4),
        labels=np.array([classes[label.name] for label in labels], np.int64),
        areas=np.array(areas, np.float64),
        difficult=np.array([label.difficult for label in labels], bool),
        crowd=np.array([label.crowd for label in labels], bool),
        usable=np.array(usable, bool),
    )
    return objects.replace(ignore_boxes=np.array(regions) * (image.scale * 2)) if regions else objects
