"""KITTI: a text file for each image, whose lines are a class, three attributes, a box and 3D values."""

import re
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import number, read_lines
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.problems import BadFile, Problem

# A line starts with the class, truncation, occlusion and angle. A class may be a number, or have spaces.
START = r"(\S+(?: [^\s\d-]\S*)*)\s+-?[012](?:[.,]\d*)?\s+-?[0-3](?:[.,]0*)?\s+\S+\s+"
LINE = re.compile(START + r"(\S+)\s+(\S+)\s+(\S+)\s+(\S+)(?:\s+\S+){0,8}")
# A right edge of at least 2 must be in pixels, which tells the line from a YOLO polygon.
SIGNATURE = re.compile(
    r"\A\s*" + (START + r"\S+\s+\S+\s+(?:[2-9]|[1-9]\d+)[.,\s]").replace(r"\s+", r"[ \t]+")
)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_image_sources(
        folder, config, label_files(folder, ".txt", SIGNATURE), partial(read_files, folder, _entry)
    )


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry:
    labels = []
    for line_number, line in read_lines(path):
        if not (found := LINE.fullmatch(line)):
            form = (
                "A line is class, truncation, occlusion, angle, left, top, right, bottom and 7 more values."
            )
            raise BadFile(f"line {line_number} is not in KITTI's format", form)
        x1, y1, x2, y2 = (number(value, f"a corner on line {line_number}") for value in found.groups()[1:])
        labels.append(Label(found[1], (x1, y1, x2, y2), ignored=found[1].lower() == "dontcare"))
    return ImageEntry(stem(path), path, pairing.image_of(path), None, labels)


FORMAT = Format("kitti", (".txt",), SIGNATURE, find_sources)
