"""DOTA: a text file for each image, whose lines are four corners in pixels, a class and a difficulty."""

import re
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import read_lines
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, SplitSource
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.formats.shapes import around
from frcnn.data.problems import BadFile, Problem

LINE_FORM = "A line is 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', in pixels. 'difficult' may be left out."
CORNERS = r"([-+]?[\d.]+(?:[eE][-+]?\d+)?),?[ \t]+" * 8
LINE = re.compile(CORNERS + r"(\S.*?)(?:,?[ \t]+([012]))?")  # DOTA's tiling marks a cut object with 2
HEADER = re.compile(r"[A-Za-z][\w ]*:.*")  # such as "gsd:0.14"
# If the class is a number, a coordinate of at least 10 tells the line from YOLO's, which has fractions.
NUMBERED = rf"(?=.*[ \t]\d\d){CORNERS}\d+,?[ \t]+[012][ \t]*$"
SIGNATURE = re.compile(rf"\A\s*(imagesource:|gsd:|{CORNERS}(?![-+\d.eE]+(?!\S))\S|{NUMBERED})", re.MULTILINE)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    files, read = label_files(folder, ".txt", SIGNATURE), partial(read_files, folder, _entry)
    return per_image_sources(folder, config, files, read, with_unlabelled=True)


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry:
    labels = []
    for line_number, line in read_lines(path):
        if found := LINE.fullmatch(line):
            *values, name, difficulty = found.groups()
            label = around(name, zip(values[::2], values[1::2], strict=True), "rotated box")
            labels.append(label._replace(difficult=difficulty in ("1", "2")))
        elif not HEADER.fullmatch(line):
            raise BadFile(f"line {line_number} is not in DOTA's format", LINE_FORM)
    return ImageEntry(stem(path), path, pairing.image_of(path), None, labels)


FORMAT = Format("dota", (".txt",), SIGNATURE, find_sources)
