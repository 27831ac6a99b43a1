"""Checking the drawn shapes, and preparing them for the task: as masks, as rotated boxes, or not at all."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from frcnn.config import Config
from frcnn.config.fields import Task
from frcnn.data.formats.entries import Annotations, ImageEntry, Label
from frcnn.data.formats.shapes import clockwise
from frcnn.data.problems import Problem, counted
from frcnn.data.records import Split
from frcnn.structures.convex import polygon_area
from frcnn.structures.geometry import GeometricTransform, Size, point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_area, mask_bounds, shape_bounds
from frcnn.structures.outlines import object_corners
from frcnn.structures.shapes import Corners, Mask, Polygons, shape_column

FIX_THE_SHAPE = "Correct the shape, or set data.on_bad_shape=box to use only the box of such an object."
FIX_THE_SIZE = "Save the mask at the size of its image, or set data.on_size_mismatch=rescale to stretch it."
ADD_SHAPES = (
    "Label the shapes, or set task=boxes. If the dataset has them in other files, "
    "choose those with data.format."
)
MAX_REACH = 10  # a shape is refused if it is this many times larger than its image


def keeps_shapes(config: Config) -> bool:
    """Return whether drawn shapes are needed. Upright boxes need them only to be fitted after a rotation."""
    return config.task != "boxes" or config.augment.rotation > 0


def drop_box_only_copies(group: Sequence[Annotations]) -> None:
    """Remove the entries that have only boxes, where another source gives the same boxes with their shapes.

    Masks are often published as a second label file for a dataset that already has boxes.
    """
    if len(group) < 2:
        return
    counts = Counter(entry.image for each in group for entry in each.entries if entry.image)

    def key(entry: ImageEntry) -> object:
        boxes = sorted(
            (label.name, *(round(value, 1) for value in label.box)) for label in entry.labels or ()
        )
        return entry.image, *boxes

    shaped: set[object] = set()
    for each in sorted(group, key=lambda each: not any(map(_has_shapes, each.entries))):
        repeated = [entry for entry in each.entries if counts[entry.image or ""] > 1]
        if any(map(_has_shapes, each.entries)):
            shaped.update(map(key, repeated))
        elif copies := {entry.source: entry for entry in repeated if key(entry) in shaped}:
            each.entries = [entry for entry in each.entries if entry.source not in copies]
            cause = f"gives {counted(len(copies), 'image')} the same boxes as another file, but no shapes"
            source, first = next(iter(copies.items()))
            action = "The labels that have the shapes are used."
            each.problems.append(Problem(first.listed_in or source, cause, action, minor=True))


def _has_shapes(entry: ImageEntry) -> bool:
    return any(label.shape for label in entry.labels or ())


def checked_shapes(entry: ImageEntry, size: Size, config: Config, problems: list[Problem]) -> list[Label]:
    """Return the entry's labels, with only those shapes that are sound and that the task can use.

    `size` is the image's height and width in the units of the labels. Faults are added to `problems`.
    """
    if not keeps_shapes(config):
        return entry.labels or []
    labels, stops = [], config.task != "boxes" and config.data.on_bad_shape == "stop"
    for label in entry.labels or ():
        fault, fix = label.fault, FIX_THE_SHAPE
        if isinstance(label.shape, Mask) and label.mask_size not in (None, size, entry.size):
            height, width = label.mask_size or size
            stretch = GeometricTransform.crop_and_resize((0, 0, width, height), size)
            label = label._replace(shape=label.shape.transformed(stretch))
            if config.data.on_size_mismatch != "rescale":
                fault, fix = f"is {width}×{height}, but the image is {size[1]}×{size[0]}", FIX_THE_SIZE
        if not (fault := fault or _misplacement(label, size)):
            labels.append(_for_task(label, config.task))
            continue
        box = ", ".join(f"{value:.6g}" for value in label.box)
        cause = f"the polygon or mask of the '{label.name}' box ({box}) {fault}"
        action = fix if stops else "Only the box of the object is used."
        problems.append(Problem(entry.source, cause, action, fatal=stops, minor=config.task == "boxes"))
        labels.append(label._replace(shape=None))
    return labels


def _misplacement(label: Label, size: Size) -> str:
    """Return what is wrong with the place of a label's shape, or "" if it lies on the label's box."""
    if (shape := label.shape) is None:
        return ""
    x1, y1, x2, y2 = shape_bounds(shape)
    left, right, top, bottom = *sorted(label.box[::2]), *sorted(label.box[1::2])
    if x1 < x2 and (x1 > right + 1 or y1 > bottom + 1 or x2 < left - 1 or y2 < top - 1):
        return f"lies outside that box, at ({x1:.6g}, {y1:.6g}, {x2:.6g}, {y2:.6g})"
    return "is far larger than the image" if max(x2 - x1, y2 - y1) > MAX_REACH * max(size) else ""


def _for_task(label: Label, task: Task) -> Label:
    """Return the label with its shape in the form that the task learns from."""
    shape = label.shape
    if isinstance(shape, Mask):
        x1, y1, x2, y2 = mask_bounds(shape)
        if x1 == x2:
            return label._replace(shape=None)
        return label._replace(box=(x1, y1, x2, y2)) if label.kind == "mask" and task != "boxes" else label
    if task == "masks" and isinstance(shape, Corners):  # a rotated box does not outline its object
        return label._replace(shape=None)
    if task == "rotated" and isinstance(shape, Polygons) and [len(part) for part in shape.parts] == [4]:
        return label._replace(shape=clockwise(shape.parts[0]))
    return label


def with_mask_areas(objects: Instances, unknown: np.ndarray, size: Size) -> Instances:
    """Return the objects with their masks' areas, where `unknown` `[N]` says that the labels gave no area.

    An object whose polygon covers no pixel keeps only its box.
    """
    if objects.shapes is None:
        return objects
    areas, shapes = objects.areas.copy(), list(objects.shapes)
    for index in np.flatnonzero(unknown):
        if shapes[index] is not None and (area := mask_area(shapes[index], size)):
            areas[index] = area
        else:
            shapes[index] = None
    return objects.replace(areas=areas, shapes=shape_column(shapes))


def with_rectangles(objects: Instances) -> Instances:
    """Return the objects with `corners`, and with the upright bounds of those as their boxes.

    An object whose rectangle has no area is not usable.
    """
    corners = object_corners(objects)
    has_area = np.array([polygon_area(each) > 1e-6 for each in corners], bool)
    return objects.replace(corners=corners, boxes=point_bounds(corners), usable=objects.usable & has_area)


def missing_shapes(
    splits: Mapping[str, Split], task: Task, place: str, fix: str = ADD_SHAPES
) -> Iterator[Problem]:
    """Yield a problem for each split that has objects with only a box. It is fatal if none has a shape."""
    if task == "boxes":
        return
    lacking = "no mask or polygon" if task == "masks" else "no rotated box, polygon or mask"
    for use, split in splits.items():
        total, bare = 0, Counter[str]()
        for record in split.records:
            objects, learnt = record.objects, record.learnt(True)
            drawn = 0 if objects.shapes is None else sum(map(bool, objects.shapes[learnt]))
            total += int(learnt.sum())
            bare[record.path or f"{use}[{record.id}]"] += int(learnt.sum()) - drawn
        if not bare.total():
            continue
        if bare.total() == total and "train" in splits and (use == "train" or task == "masks"):
            cause = f"the split '{split.name}' has {lacking}, which task={task} needs"
            yield Problem(place, cause, fix, fatal=True)
            continue
        cause = f"{bare.total()} of the {total} objects of '{split.name}' have {lacking}"
        action = "They train the box and not the mask." if task == "masks" else "They count as upright boxes."
        yield Problem(bare.most_common(1)[0][0], cause, action)


def task_hint(entries: Iterable[ImageEntry]) -> str:
    """Return a hint about the masks or rotated boxes that `task=boxes` leaves unused, or "" without any."""
    kinds = Counter(label.kind for entry in entries for label in entry.labels or () if label.shape)
    rotated = kinds.pop("rotated box", 0)
    found = [(kinds.total(), "mask", "task=masks"), (rotated, "rotated box", "task=rotated")]
    if not (found := [each for each in found if each[0]]):
        return ""
    drawn = " and ".join(counted(count, noun) for count, noun, _ in found)
    tasks = " or ".join(setting for *_, setting in found)
    return f"The labels have {drawn}, but only upright boxes are learnt. To learn the shapes, add {tasks}."
