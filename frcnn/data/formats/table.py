"""The table of label formats. A new one is a module with a `FORMAT`, listed here and in `data.format`."""

import re

from frcnn.data.discovery.files import peek
from frcnn.data.discovery.folder import suffix
from frcnn.data.formats import (
    box_csv,
    coco,
    createml,
    cvat,
    dota,
    huggingface,
    instance_png,
    kitti,
    labelme,
    labelme_xml,
    labelstudio,
    via,
    visdrone,
    voc,
    yolo,
)

# A file that matches two signatures belongs to the earlier format. YOLO's matches other text formats too.
READERS = (
    voc,
    labelstudio,
    via,
    createml,
    labelme,
    coco,
    dota,
    kitti,
    visdrone,
    yolo,
    cvat,
    labelme_xml,
    box_csv,
    huggingface,
    instance_png,
)
FORMATS = {each.FORMAT.name: each.FORMAT for each in READERS}
EXCHANGE = ("voc", "coco", "yolo")  # the formats that people convert other labels to

# Formats that are recognised but cannot be read, each with its extensions and signature.
UNSUPPORTED = {
    "Datumaro's JSON": (".json", r'"categories"\s*:\s*\{\s*"label"'),
    "Supervisely's JSON": (".json", r'"exterior"\s*:'),
    "VoTT's JSON": (".json", r'"boundingBox"\s*:'),
    "V7 Darwin's JSON": (".json", r"darwin\.v7labs|darwin-public"),
    "a project of VIA 3": (".json", r'"vid_list"\s*:'),
    "Labelbox's export": (".json .ndjson", r'"(data_row|Labeled Data)"\s*:'),
    "Open Images' CSV": (".csv", r"\AImageID,Source,LabelName"),
    "Keras YOLO's list": (".txt", r"\A\S+\.\w+ (\d+,){4}\d+"),
}
SIGNATURES = [
    *((kind, endings.split(), re.compile(pattern)) for kind, (endings, pattern) in UNSUPPORTED.items()),
    *((each.name, each.suffixes, each.signature) for each in FORMATS.values()),
]
LABEL_SUFFIXES = {ending for _, endings, _ in SIGNATURES for ending in endings}
# What to tell the user about other files that may hold labels.
PACKED = {
    ".zip": "a zip, which is read only if data.root gives it",
    **dict.fromkeys(
        (".tar", ".gz", ".tgz", ".xz", ".7z", ".rar"), "an archive, which must be unpacked first"
    ),
    **dict.fromkeys((".tfrecord", ".record"), "TFRecord"),
    **dict.fromkeys((".parquet", ".arrow"), "a Parquet or Arrow table"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet, which must be saved as CSV"),
    ".csv": "a table without the columns filename, class, xmin, ymin, xmax and ymax",
}
# A file that is named like an image and matches this holds labels, whichever tool wrote it.
ANY_LABELS = re.compile(
    r'"(shapes|objects|regions|annotations?|labels|boxes|bbox)"\s*:\s*\[\s*[^\s\]]|<(object|box|polygon)[\s>]',
    re.IGNORECASE,
)


def kind_of(path: str) -> str | None:
    """Return a label file's format, as a key of `FORMATS` or `UNSUPPORTED`, or None for other files."""
    ending, start = suffix(path), peek(path)
    return next(
        (kind for kind, endings, pattern in SIGNATURES if ending in endings and pattern.search(start)), None
    )


def holds_labels(path: str) -> bool:
    """Return whether a file that is named like an image holds labels in any format, known or not."""
    return bool(kind_of(path) or ANY_LABELS.search(peek(path)))
