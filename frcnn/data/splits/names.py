"""What a file's name says about its image: its place in a sequence, and the photograph it was made from."""

import re
from typing import NamedTuple

from frcnn.data.discovery.folder import fold, stem
from frcnn.data.records import Record

AUGMENTED = re.compile(r"(.+)\.rf\.\w{16,}")  # Roboflow gives each augmented copy a name of this form.
NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)")
VIDEO_WORD = re.compile(r"(frame|mp4|mov|avi|mkv|webm)[\W_]*#")


class SequencePlace(NamedTuple):
    """The parts of a name such as `clip2_0017.jpg`."""

    pattern: str  # the name with "#" in place of its last number, as in "clip2_#"
    number: int

    @property
    def is_video_frame(self) -> bool:
        return bool(VIDEO_WORD.search(self.pattern))


def source_name(record: Record) -> str | None:
    """Return the name of the photograph that an exporter made this image from, if the file's name says it."""
    found = AUGMENTED.fullmatch(stem(record.path or ""))
    return found[1] if found else None


def sequence_place(record: Record) -> SequencePlace | None:
    """Return the image's place in a numbered sequence, or None if its name has no number."""
    found = NUMBERED.fullmatch(fold(source_name(record) or stem(record.path or "")))
    return SequencePlace(f"{found[1]}#{found[3]}", int(found[2])) if found else None
