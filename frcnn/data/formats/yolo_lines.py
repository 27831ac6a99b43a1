"""The lines of YOLO label files: boxes, polygons or poses, and the columns that tools add to a box."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from frcnn.data.discovery.files import number, read_lines
from frcnn.data.formats.entries import Label
from frcnn.data.formats.shapes import around, centred
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box

FORM = "A line is 'class x y width height', or a class and a polygon's points."
Values = Sequence[float]  # the numbers on a line, after the class
Reader = Callable[[str, Values], Label]  # takes the class name and the values


class Line(NamedTuple):
    """One line of a label file."""

    file: str
    number: int
    class_number: int
    values: Values

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number}"


def read_label_lines(path: str, problems: list[Problem]) -> list[Line]:
    """Return the lines of a label file. Lines that cannot be read are added to `problems`."""
    lines = []
    for line_number, line in read_lines(path):
        if text := line.partition("#")[0].strip(" \t,;"):
            words = re.split(r"\s*;\s*|,?\s+", text)
            try:
                first, *values = (
                    number(word, "a value") for word in (words if words[1:] else text.split(","))
                )
                if not first.is_integer() or first < 0:
                    raise BadFile(
                        f"class index {first:g} is out of range",
                        "A class index is a whole number, counted from 0.",
                    )
                lines.append(Line(path, line_number, int(first), values))
            except BadFile as error:
                problems.append(error.at(f"{path}, line {line_number}"))
    return lines


def line_readers(lines: Sequence[Line], keypoints: bool, problems: list[Problem]) -> dict[int, Reader]:
    """Return the function that reads a line, for each number of values that occurs in `lines`.

    A single line seldom shows what its values mean, so all the lines of a split decide together. `keypoints`
    says that data.yaml declares poses.
    """
    by_length = defaultdict(list)
    for line in lines:
        by_length[len(line.values)].append(line)
    has_polygons = any(length > 6 and length % 2 == 0 for length in by_length)
    readers: dict[int, Reader] = {}
    for length, own in by_length.items():
        rows = [line.values for line in own]
        # A keypoint is x, y and a visibility. A visibility of 2 cannot be a polygon's coordinate.
        posed = length > 4 and (keypoints or (length % 3 == 1 and any(2 in row[6::3] for row in rows)))
        try:
            if length == 4 or posed:
                readers[length] = partial(_box, _first_four)
            elif length == 5 or (length == 6 and not has_polygons and _mostly_fit(rows, _first_four)):
                readers[length] = partial(_box, _box_among_other_columns(rows))
                action = "Every box is used. The extra values, a score or a track id, are ignored."
                problems.append(
                    Problem(own[0].place, f"has {length + 1} values, as {len(own)} lines do", action)
                )
            elif length >= 6 and length % 2 == 0:
                # Rotated boxes have four corners. Polygons do not all have the same number of points.
                readers[length] = partial(
                    _outline, "rotated box" if by_length.keys() <= {4, 8} else "polygon"
                )
            else:
                raise BadFile(f"has {length + 1} values", f"{FORM} For poses, give kpt_shape in data.yaml.")
        except BadFile as error:
            problems += [error.at(line.place) for line in own]
    return readers


def _box_among_other_columns(rows: Sequence[Values]) -> Callable[[Values], Box]:
    """Return the function that finds the box among five or six values.

    Ultralytics appends a score, a track id or both. Trackers put the id before the box.
    """
    whole = [all(value.is_integer() for value in column) for column in zip(*rows, strict=True)]
    if whole[0] and _mostly_fit(rows, _after_an_id):
        return _after_an_id
    if len(whole) == 6 and not any(whole[4:]):
        raise BadFile(
            "is a triangle, or a box with two more columns",
            "Remove the columns after the box, or repeat a triangle's last point.",
        )
    if len(whole) == 5 and not _mostly_fit(rows, _first_four) and _mostly_fit(rows, _after_an_id):
        raise BadFile("seems to have a score before its box", f"{FORM} Remove the score column.")
    return _first_four


def _mostly_fit(rows: Sequence[Values], reader: Callable[[Values], Box]) -> bool:
    """Return whether at least 90% of the boxes that `reader` gives lie inside the image."""
    return sum(min(box) > -0.02 and max(box) < 1.02 for box in map(reader, rows)) >= 0.9 * len(rows)


def _first_four(values: Values) -> Box:
    return centred(*values[:4])


def _after_an_id(values: Values) -> Box:
    return _first_four(values[1:])


def _box(find_box: Callable[[Values], Box], name: str, values: Values) -> Label:
    return Label(name, find_box(values))


def _outline(kind: str, name: str, values: Values) -> Label:
    # Four corners stay a polygon, so that they can also be learnt as a mask.
    return around(name, zip(values[0::2], values[1::2], strict=True))._replace(kind=kind)
