"""The annotation formats. A new one is a module with a `FORMAT`, named here and in `data.format`."""

import re

from frcnn.data.files import peek
from frcnn.data.folder import suffix
from frcnn.data.formats import coco, voc, yolo

FORMATS = {each.name: each for each in (voc.FORMAT, coco.FORMAT, yolo.FORMAT)}

# Labels that have no reader, such as LabelMe's. Their image must not be taken as empty.
UNREAD = {
    ".json": re.compile(r'"(shapes|objects|regions|annotations?|labels|boxes|bbox)"\s*:\s*\[\s*[^\s\]]'),
    ".xml": re.compile(r"<(object|box|polygon)[\s>]", re.IGNORECASE),
}
LABEL_SUFFIXES = {each.suffix for each in FORMATS.values()} | set(UNREAD)


def holds_labels(path: str) -> bool:
    """In any format."""
    unread = UNREAD.get(suffix(path))
    return any(each.holds_labels(path) for each in FORMATS.values()) or bool(
        unread and unread.search(peek(path))
    )
