"""The objects in one image, as NumPy arrays. `padded.py` has the same for a batch of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

import numpy as np

from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.shapes import shape_column

# An optional field is None where it does not apply. Writing that as `Any` lets code that knows which fields
# it has, such as scoring, use them without a check before each use.
OptionalArray: TypeAlias = np.ndarray | Any

NO_BOXES = np.zeros((0, 4))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Instances:
    """The N labelled or detected objects in one image.

    Indexing selects objects, and every field follows. To add a kind of output, add an optional field here,
    and move it in `transformed` if it has a position.

    Example:
        >>> boxes = np.array([[0, 0, 8, 8], [4, 4, 9, 9]])
        >>> found = Instances(boxes=boxes, labels=np.array([0, 2]), scores=np.array([0.9, 0.2]))
        >>> found[found.scores > 0.5].labels.tolist()
        [0]
    """

    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2 in pixels; a labelled box may reach outside the image
    labels: np.ndarray  # [N] indices into the classes

    # Detections have this field.
    scores: OptionalArray = None  # [N]

    # The network's targets and outputs have one of these fields, if the task has it.
    corners: OptionalArray = None  # [N, 4, 2] a rotated box, clockwise on screen; never cut to the image
    # [N, M, M] a mask stretched over the object's box. A target is uint8, from 0 to 255 for the share of
    # a cell that the object covers. An output is a probability.
    box_masks: OptionalArray = None
    has_mask: OptionalArray = None  # [N] of targets: False for an object that was labelled with only a box

    # Labelled objects have these fields.
    areas: OptionalArray = None  # [N] in square pixels, for COCO's AP by size
    difficult: OptionalArray = None  # [N] VOC's flag for an object that is not scored
    crowd: OptionalArray = None  # [N] COCO's flag for one box around many objects
    usable: OptionalArray = None  # [N] False for duplicates and empty boxes, which training leaves out

    # [N] the `Shape` that was drawn or the `Mask` that was detected, or None for an upright box.
    shapes: OptionalArray = None

    # This field belongs to the image, so indexing keeps all of it.
    ignore_boxes: np.ndarray = field(default_factory=lambda: NO_BOXES)  # [I, 4] neither object nor background

    @classmethod
    def labelled(cls, boxes: np.ndarray, labels: np.ndarray, **known: Any) -> "Instances":
        """Return labelled objects. By default, each is usable, and is neither difficult nor a crowd.

        `known` gives values for any other fields, such as `crowd` or `areas`.
        """
        no = np.zeros(len(labels), bool)
        usual = {"areas": (boxes[:, 2:] - boxes[:, :2]).prod(1), "difficult": no, "crowd": no, "usable": ~no}
        return cls(boxes=boxes, labels=labels, **usual | known)

    @classmethod
    def concatenate(cls, parts: Sequence["Instances"]) -> "Instances":
        """Return the objects of all `parts`, which must have the same fields, except for `shapes`."""
        if any(part.shapes is not None for part in parts):
            parts = [
                part.replace(shapes=shape_column([None] * len(part))) if part.shapes is None else part
                for part in parts
            ]
        names = [*parts[0].columns(), "ignore_boxes"]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: np.ndarray | Sequence[int] | slice | int) -> "Instances":
        """Return the objects that a mask, a list of indices, a slice or a single index selects."""
        index = [int(index)] if isinstance(index, int | np.integer) else index
        selected = {name: column[index] for name, column in self.columns().items()}
        return Instances(**selected, ignore_boxes=self.ignore_boxes)

    __iter__ = None  # Without this, Python would iterate by calling `__getitem__` with single integers.

    def columns(self) -> dict[str, np.ndarray]:
        """Return, by name, the fields that are present and have one row for each object."""
        return {name: column for name in _COLUMN_NAMES if (column := getattr(self, name)) is not None}

    def replace(self, **changes: Any) -> "Instances":
        """Return a copy with new values for the given fields."""
        return replace(self, **changes)

    @property
    def scored(self) -> np.ndarray:
        """A mask `[N]` of the objects that are scored, because they are neither difficult nor crowds."""
        return ~(self.difficult | self.crowd)

    def transformed(self, transform: GeometricTransform) -> "Instances":
        """Return the objects after a geometric transform, with their shapes and the ignored regions."""
        moved = {"boxes": transform.move_boxes(self.boxes)}
        if len(self.ignore_boxes):
            moved["ignore_boxes"] = transform.move_boxes(self.ignore_boxes)
        if self.areas is not None:
            moved["areas"] = self.areas * transform.area_factor
        if self.corners is not None:
            corners = transform.move_points(self.corners)
            moved["corners"] = corners[:, [0, 3, 2, 1]] if transform.mirrors else corners
        if self.shapes is not None:
            moved["shapes"] = shape_column([shape and shape.transformed(transform) for shape in self.shapes])
        return self.replace(**moved)

    def clipped(self, window: Sequence[float]) -> "Instances":
        """Return the objects with every box cut to the box `window`. Drawn shapes are kept whole."""
        low, high = tuple(window[:2]) * 2, tuple(window[2:]) * 2
        return self.replace(boxes=self.boxes.clip(low, high), ignore_boxes=self.ignore_boxes.clip(low, high))


_COLUMN_NAMES = [each.name for each in fields(Instances) if each.name != "ignore_boxes"]
NO_OBJECTS = Instances.labelled(NO_BOXES, np.zeros(0, np.int64))
