"""The lines of YOLO label files: boxes, polygons or poses, and the columns that tools add to a box."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from frcnn.data.discovery.files import number, read_lines
from frcnn.data.problems import BadFile, Problem
from frcnn.data.records import Box

FORM = "A line is 'class x y width height', or a class and a polygon's points."
Values = Sequence[float]


class Line(NamedTuple):
    file: str
    number: int
    class_number: int
    values: Values

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number}"


def read_label_lines(path: str, problems: list[Problem]) -> list[Line]:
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
                        f"class index {first:g} is out of range", "Indices are whole, and start at 0."
                    )
                lines.append(Line(path, line_number, int(first), values))
            except BadFile as error:
                problems.append(error.at(f"{path}, line {line_number}"))
    return lines


def box_readers(
    lines: Sequence[Line], keypoints: bool, problems: list[Problem]
) -> dict[int, Callable[[Values], Box]]:
    """How to read the lines of each length. One line seldom shows that, so a whole split decides together."""
    by_length = defaultdict(list)
    for line in lines:
        by_length[len(line.values)].append(line)
    has_polygons = any(length > 6 and length % 2 == 0 for length in by_length)
    readers: dict[int, Callable[[Values], Box]] = {}
    for length, own in by_length.items():
        rows = [line.values for line in own]
        # A keypoint is x, y and a visibility, whose 2 no polygon's coordinate could be.
        posed = length > 4 and (keypoints or (length % 3 == 1 and any(2 in row[6::3] for row in rows)))
        try:
            if length == 4 or posed:
                readers[length] = _first_four
            elif length == 5 or (length == 6 and not has_polygons and _mostly_fit(rows, _first_four)):
                readers[length] = _beside_other_columns(rows)
                action = "Every box is used, and its score or track id is ignored."
                problems.append(
                    Problem(own[0].place, f"has {length + 1} values, as {len(own)} lines do", action)
                )
            elif length >= 6 and length % 2 == 0:
                readers[length] = polygon_box
            else:
                raise BadFile(f"has {length + 1} values", f"{FORM} For poses, give kpt_shape in data.yaml.")
        except BadFile as error:
            problems += [error.at(line.place) for line in own]
    return readers


def _beside_other_columns(rows: Sequence[Values]) -> Callable[[Values], Box]:
    """Ultralytics appends a score, a track id or both. Trackers put the id before the box."""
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
    return sum(min(box) > -0.02 and max(box) < 1.02 for box in map(reader, rows)) >= 0.9 * len(rows)


def _first_four(values: Values) -> Box:
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _after_an_id(values: Values) -> Box:
    return _first_four(values[1:])


def polygon_box(values: Values) -> Box:
    return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])
