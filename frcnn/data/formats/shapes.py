"""Making labels from drawn shapes. A label keeps its shape, and has the upright box around it.

Angles are in degrees, clockwise on screen.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from frcnn.data.discovery.files import number
from frcnn.data.formats.entries import Label
from frcnn.data.labels.class_names import spelling
from frcnn.data.problems import BadFile, Problem, counted
from frcnn.data.records import Box
from frcnn.structures.geometry import cos_sin
from frcnn.structures.masks import mask_bounds
from frcnn.structures.shapes import Corners, Mask, Polygons, Shape

ELLIPSE_VERTICES = 64
NOT_READ = Polygons(())  # stands in for a polygon or a mask that exists, but that the task does not need
LINES_AND_POINTS = ("line", "linestrip", "polyline", "point", "points", "skeleton", "tag")


def rectangle(name: str, box: Sequence[float], degrees: float = 0) -> Label:
    """Return the label of a box that is rotated about its centre. With no rotation, it is an upright box."""
    x1, y1, x2, y2 = box
    return rotated_box(name, box, degrees) if degrees % 360 else Label(name, (x1, y1, x2, y2))


def rotated_box(name: str, box: Sequence[float], degrees: float) -> Label:
    """Return the label of a box that is rotated about its centre, even by an angle of 0."""
    x1, y1, x2, y2 = box
    cos, sin = map(abs, cos_sin(degrees))
    x, y, across, down = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (across / 2, down / 2)
    upright = centred(x, y, across * cos + down * sin, across * sin + down * cos)
    return Label(
        name, upright, kind="rotated box", shape=clockwise(_rotated(offsets, degrees) + np.array([x, y]))
    )


def ellipse(name: str, x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Label:
    """Return the label of an ellipse with the centre `x, y`. Its shape is a polygon."""
    cos, sin = cos_sin(degrees)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
    offsets = np.stack([radius_x * np.cos(angles), radius_y * np.sin(angles)], axis=1)
    outline = Polygons((_rotated(offsets, degrees) + np.array([x, y]),))
    return Label(name, centred(x, y, width, height), kind="ellipse", shape=outline)


def around(name: str, points: Iterable[Sequence[object]], kind: str = "polygon") -> Label:
    """Return the label whose box encloses `points`. A polygon or a rotated box keeps them as its shape."""
    points = list(points)
    if any(len(point) != 2 for point in points):
        raise BadFile(
            f"the '{name}' {kind} has a point that is not an x and a y", "Correct it, or remove it."
        )
    pairs = [(number(x, "a point's x"), number(y, "a point's y")) for x, y in points]
    if not pairs:
        return no_box(name, "shape without points")
    xs, ys = zip(*pairs, strict=True)
    label = Label(name, (min(xs), min(ys), max(xs), max(ys)), kind=kind)
    if kind == "rotated box" and len(pairs) == 4:
        return label._replace(shape=clockwise(np.array(pairs)))
    if kind not in ("polygon", "rotated box"):
        return label
    if len(pairs) < 3:
        return label._replace(fault=f"has only {counted(len(pairs), 'point')}")
    return label._replace(shape=Polygons((np.array(pairs),)))


def mask_label(name: str, mask: Mask) -> Label:
    """Return the label of a mask, with the box around its pixels."""
    x1, y1, x2, y2 = mask_bounds(mask)
    return Label(name, (x1, y1, x2, y2), kind="mask", shape=mask)


def with_shape(label: Label, read: Callable[[], Shape]) -> Label:
    """Return the label with the shape that `read` returns, or with the fault that `read` raises.

    The object still has its box, so only a task that needs the shape stops for the fault.
    """
    try:
        return label._replace(shape=read())
    except BadFile as error:
        return label._replace(fault=error.cause)


def clockwise(points: np.ndarray) -> Corners:
    """Return the four corners `[4, 2]` of a rotated box in clockwise order, from the same first corner."""
    x, y = (points - points.mean(0)).T
    angles = np.arctan2(y, x)
    return Corners(points[np.argsort((angles - angles[0]) % (2 * np.pi), kind="stable")])


def join_parts(labels: Iterable[tuple[Label, Hashable]], place: str, problems: list[Problem]) -> list[Label]:
    """Return the labels, with the polygons of one class and one group joined into one object.

    Each label comes with its group, or None. Joins are reported in `problems`, for the file `place`.
    """
    objects: dict[Hashable, list[Label]] = defaultdict(list)
    for index, (label, group) in enumerate(labels):
        is_part = group is not None and isinstance(label.shape, Polygons)
        objects[(spelling(label.name), group) if is_part else index].append(label)
    joined = []
    for first, *others in objects.values():
        if others:
            x1, y1, x2, y2 = zip(first.box, *(other.box for other in others), strict=True)
            shapes = [each.shape for each in (first, *others) if isinstance(each.shape, Polygons)]
            outline = Polygons(tuple(part for shape in shapes for part in shape.parts))
            first = first._replace(box=(min(x1), min(y1), max(x2), max(y2)), shape=outline)
            cause = f"has {counted(len(shapes), 'polygon')} of '{first.name}' with the same group id"
            problems.append(Problem(place, cause, "They were read as the parts of one object."))
        joined.append(first)
    return joined


def line_or_point(name: str, kind: str) -> Label:
    """Return the label of a shape without an area. Refuse an unknown kind, as that may enclose an object."""
    if kind not in LINES_AND_POINTS:
        raise BadFile(f"has a shape of the unknown kind '{kind}'", "Correct it, or draw it as a box.")
    return no_box(name, kind)


def no_box(name: str, kind: str) -> Label:
    """Return the label of a shape that has no box. It is later reported and left out."""
    return Label(name, (0, 0, 0, 0), kind=kind)


def class_text(value: object) -> str:
    """Return a class name that a JSON file may give as text, as a number or as null."""
    return "" if value is None else str(value).strip()


def centred(x: float, y: float, width: float, height: float) -> Box:
    """Return the box with the centre `x, y`."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _rotated(offsets: np.ndarray, degrees: float) -> np.ndarray:
    cos, sin = cos_sin(degrees)
    return offsets @ np.array([[cos, sin], [-sin, cos]])
