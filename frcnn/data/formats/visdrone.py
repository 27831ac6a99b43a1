"""VisDrone's detection labels: a text file for each image, with eight comma-separated values on each line."""

import re
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import read_lines
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.discovery.pairing import Pairing
from frcnn.data.formats.entries import Format, ImageEntry, Label, SplitSource
from frcnn.data.formats.per_image import label_files, per_image_sources, read_files
from frcnn.data.problems import BadFile, Problem

CLASSES = (
    *("ignored regions", "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"),
    *("awning-tricycle", "bus", "motor", "others"),
)
LINE_FORM = "A line is 'left,top,width,height,score,category,truncation,occlusion', with a category up to 11."
# The box, the score, the category, the truncation and the occlusion.
COLUMNS = [
    *[r"(-?\d+(?:\.\d+)?)"] * 4,
    *(rf"{whole}(?:\.0+)?" for whole in ("([01])", r"(1[01]|\d)", "-?[012]", "-?[012]")),
]
LINE = re.compile(r"[ \t,;]+".join(COLUMNS) + "[,;]?")
# Only commas count here, because eight values with spaces between them can be a YOLO pose.
SIGNATURE = re.compile(r"\A\s*" + r" *, *".join(COLUMNS) + r",?[ \t]*$", re.MULTILINE)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    files = label_files(folder, ".txt", SIGNATURE)
    return per_image_sources(folder, config, files, partial(read_files, folder, _entry))


def _entry(pairing: Pairing, path: str, problems: list[Problem]) -> ImageEntry:
    labels = []
    for line_number, line in read_lines(path):
        if not (found := LINE.fullmatch(line)):
            raise BadFile(f"line {line_number} is not in VisDrone's format", LINE_FORM)
        x, y, width, height, score, category = map(float, found.groups())
        ignored = score == 0 or category == 0  # a score of 0 marks a box that VisDrone does not evaluate
        labels.append(Label(CLASSES[int(category)], (x, y, x + width, y + height), ignored=ignored))
    return ImageEntry(stem(path), path, pairing.image_of(path), None, labels)


FORMAT = Format("visdrone", (".txt",), SIGNATURE, find_sources)
