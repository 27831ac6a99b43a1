"""The annotation formats. A new one is a module with a `FORMAT`, named here and in `data.format`."""

import re

from frcnn.data.discovery.files import peek
from frcnn.data.discovery.folder import suffix
from frcnn.data.formats import (
    box_csv,
    coco,
    createml,
    cvat,
    huggingface,
    kitti,
    labelme,
    labelme_xml,
    labelstudio,
    via,
    voc,
    yolo,
)

# Where a file has two signatures, the earlier format has it: KITTI's lines may start as YOLO's do.
READERS = (
    voc,
    labelstudio,
    via,
    createml,
    labelme,
    coco,
    kitti,
    yolo,
    cvat,
    labelme_xml,
    box_csv,
    huggingface,
)
FORMATS = {each.FORMAT.name: each.FORMAT for each in READERS}
EXCHANGE = ("voc", "coco", "yolo")  # what the files of labelling tools get converted to

# Labels that have no reader.
UNSUPPORTED = {
    "CVAT for video": (".xml", r"<track\s[^>]*label="),
    "Datumaro's JSON": (".json", r'"categories"\s*:\s*\{\s*"label"'),
    "Supervisely's JSON": (".json", r'"exterior"\s*:'),
    "VoTT's JSON": (".json", r'"boundingBox"\s*:'),
    "V7 Darwin's JSON": (".json", r"darwin\.v7labs|darwin-public"),
    "a project of VIA 3": (".json", r'"vid_list"\s*:'),
    "Labelbox's export": (".json .ndjson", r'"(data_row|Labeled Data)"\s*:'),
    "Open Images' CSV": (".csv", r"\AImageID,Source,LabelName"),
    "DOTA's labels": (".txt", r"\A(imagesource:|([\d.]+ ){8}[A-Za-z])"),
    "Keras YOLO's list": (".txt", r"\A\S+\.\w+ (\d+,){4}\d+"),
}
SIGNATURES = [
    *((kind, endings.split(), re.compile(pattern)) for kind, (endings, pattern) in UNSUPPORTED.items()),
    *((each.name, each.suffixes, each.signature) for each in FORMATS.values()),
]
LABEL_SUFFIXES = {ending for _, endings, _ in SIGNATURES for ending in endings}
PACKED = {
    ".zip": "a zip, which is read when it is itself named as the dataset",
    **dict.fromkeys((".tar", ".gz", ".tgz", ".xz", ".7z", ".rar"), "an archive, to be unpacked first"),
    **dict.fromkeys((".tfrecord", ".record"), "TFRecord"),
    **dict.fromkeys((".parquet", ".arrow"), "a Parquet or Arrow table"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet, to be saved as CSV"),
    ".csv": "a table without the columns filename, class, xmin, ymin, xmax and ymax",
}
# In a file that is named as an image, this is taken for labels, whichever tool wrote it.
ANY_LABELS = re.compile(
    r'"(shapes|objects|regions|annotations?|labels|boxes|bbox)"\s*:\s*\[\s*[^\s\]]|<(object|box|polygon)[\s>]',
    re.IGNORECASE,
)


def kind_of(path: str) -> str | None:
    """The name of the format whose labels a file holds, or a key of `UNSUPPORTED`."""
    ending, start = suffix(path), peek(path)
    return next(
        (kind for kind, endings, pattern in SIGNATURES if ending in endings and pattern.search(start)), None
    )


def holds_labels(path: str) -> bool:
    return bool(kind_of(path) or ANY_LABELS.search(peek(path)))
