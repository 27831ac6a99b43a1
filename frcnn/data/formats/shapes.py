"""From what was drawn to upright boxes. Angles are in degrees."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from frcnn.data.discovery.files import number
from frcnn.data.formats.entries import Annotations, Label
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box

DONT_CARE = "DontCare"  # the shape of a region that is ignored for every class
AREAS = {"polygon": "polygons", "ellipse": "ellipses", "rotated box": "rotated boxes", "mask": "masks"}
KEPT = {"box", DONT_CARE, *AREAS}
UNNAMED = "object"


def rectangle(name: str, box: Sequence[float], degrees: float = 0) -> Label:
    """Turned about its centre."""
    x1, y1, x2, y2 = box
    if not degrees % 360:
        return Label(name, (x1, y1, x2, y2))
    cos, sin = map(abs, cos_sin(degrees))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return Label(name, centred((x1 + x2) / 2, (y1 + y2) / 2, width, height), shape="rotated box")


def ellipse(name: str, x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Label:
    cos, sin = cos_sin(degrees)
    width, height = (
        2 * math.hypot(radius_x * cos, radius_y * sin),
        2 * math.hypot(radius_x * sin, radius_y * cos),
    )
    return Label(name, centred(x, y, width, height), shape="ellipse")


def around(name: str, points: Iterable[Sequence[object]], shape: str = "polygon") -> Label:
    pairs = [(number(x, "a point's x"), number(y, "a point's y")) for x, y in points]
    if not pairs:
        return no_box(name, "shape without points")
    xs, ys = zip(*pairs, strict=True)
    return Label(name, (min(xs), min(ys), max(xs), max(ys)), shape=shape)


def class_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def line_or_point(name: str, shape: str) -> Label:
    """A shape that is not known may enclose an object, which must not become background."""
    if shape not in ("line", "linestrip", "polyline", "point", "points", "skeleton", "tag"):
        raise BadFile(f"has a shape of the unknown kind '{shape}'", "Correct it, or draw it as a box.")
    return no_box(name, shape)


def no_box(name: str, shape: str) -> Label:
    """`keep_boxes` names it and takes it out."""
    return Label(name, (0, 0, 0, 0), shape=shape)


def centred(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def cos_sin(degrees: float) -> tuple[float, float]:
    return round(math.cos(math.radians(degrees)), 12), round(math.sin(math.radians(degrees)), 12)


def keep_boxes(found: Annotations) -> None:
    """Takes out shapes that enclose nothing, names those without a class, and says what became of each."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for index, entry in enumerate(found.entries):
        if all(label.shape == "box" and label.name for label in entry.labels or ()):
            continue
        labels = []
        for label in entry.labels or ():
            if label.shape not in KEPT:
                cause = f"the '{label.name}' {label.shape} is no box"
                found.problems.append(Problem(entry.source, cause, "Left out."))
                continue
            labels.append(label._replace(name=label.name or UNNAMED))
            for kind in [label.shape] + [UNNAMED] * (not label.name):
                counts[kind] += 1
                first.setdefault(kind, entry.source)
        found.entries[index] = entry._replace(labels=labels)
    notes = {kind: (plural, "Each became the upright box around it.") for kind, plural in AREAS.items()}
    notes[DONT_CARE] = "DontCare regions", "They are ignored in training and scoring."
    notes[UNNAMED] = "shapes without a class", f"They are called '{UNNAMED}'. See data.rename and data.drop."
    for kind, (plural, action) in notes.items():
        if counts[kind]:
            found.problems.append(Problem(first[kind], f"has {plural} ({counts[kind]} in its split)", action))
