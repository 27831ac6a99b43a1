"""From labels as written to records: what has one meaning is repaired, and the rest is reported."""

from collections.abc import Mapping

import numpy as np

from frcnn.config.data import Data
from frcnn.data.formats.entries import Box, Entry, Label
from frcnn.data.images import Header, read_header
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Objects, Record

SIZE_CHOICES = (
    "If the boxes were drawn on the images as they are now, set data.on_size_mismatch=keep. "
    "If the images were resized after labelling, set data.on_size_mismatch=rescale."
)
OUTSIDE_CHOICES = "Check that the labels belong to this image, or set data.on_outside=clip."
MISSING_CHOICES = "Add the image, or give it the labels' name, or set data.on_missing_image=skip."
ROUNDING = 0.01  # pixels of overshoot that are only the rounding of a written number


def make_record(
    entry: Entry, classes: Mapping[str, int], config: Data, open_images: bool, problems: list[Problem]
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
    shown, scale_x, scale_y = frame
    objects = _objects(entry, shown, (scale_x, scale_y), classes, config, problems)
    return Record(entry.id, entry.image, *shown, objects)


def _frame(
    entry: Entry, header: Header | None, config: Data, problems: list[Problem]
) -> tuple[Header, float, float] | None:
    """The image as its labeller saw it, and the factors that bring the boxes into its pixels."""
    if header is None:
        if entry.size is not None:
            return Header(*entry.size, 1), 1, 1
        problems.append(
            Problem(entry.source, "records no size", "The boxes' extent stands in for the image.")
        )
        boxes = np.array([label.box for label in entry.labels or ()] + [(1, 1, 1, 1)])
        return Header(int(np.ceil(boxes[:, 1::2].max())), int(np.ceil(boxes[:, 0::2].max())), 1), 1, 1
    if entry.normalised:
        return header, header.width, header.height
    if entry.size is None or entry.size == (header.height, header.width):
        return header, 1, 1
    if header.sideways and entry.size == (header.width, header.height):
        cause = "was labelled without the image's EXIF rotation"
        problems.append(Problem(entry.source, cause, "The image is used as stored, to match its boxes."))
        return Header(*entry.size, 1), 1, 1

    height, width = entry.size
    cause = f"records the size {width}×{height}, but the image is {header.width}×{header.height}"
    if config.on_size_mismatch == "stop":
        problems.append(Problem(entry.source, cause, SIZE_CHOICES, fatal=True))
        return None
    if config.on_size_mismatch == "keep":
        problems.append(Problem(entry.source, cause, "The boxes were kept as written."))
        return header, 1, 1
    problems.append(Problem(entry.source, cause, "The boxes were rescaled to the image."))
    return header, header.width / width, header.height / height


def _objects(
    entry: Entry,
    image: Header,
    scale: tuple[float, float],
    classes: Mapping[str, int],
    config: Data,
    problems: list[Problem],
) -> Objects:
    labels = entry.labels or []
    scale_x, scale_y = scale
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

    return Objects(
        boxes=np.array(boxes, np.float64).reshape(-1, 4),
        labels=np.array([classes[label.name] for label in labels], np.int64),
        areas=np.array(areas, np.float64),
        difficult=np.array([label.difficult for label in labels], bool),
        crowd=np.array([label.crowd for label in labels], bool),
        usable=np.array(usable, bool),
    )
