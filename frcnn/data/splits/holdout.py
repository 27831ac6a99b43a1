"""Validating on a share of the training images, and knowing those files again."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from frcnn.data.discovery.files import checksum
from frcnn.data.discovery.folder import name
from frcnn.data.records import Record
from frcnn.data.sample_records import SampleSource

HeldOut = Mapping[str, tuple[str, int]]  # by image id, the file's name and checksum
Group = Sequence[int]  # indices of records
# Released run folders hold checksums of exactly these fields. With another field, they would not resume.
CHECKSUMMED_FIELDS = ("boxes", "labels", "areas", "difficult", "crowd", "usable", "ignore_boxes")


def draw_holdout(records: Sequence[Record], groups: Sequence[Group], share: float, seed: int) -> list[int]:
    """A seeded share of the images, made of whole `groups`. The order of the files plays no part.

    Where it can be avoided, no class loses its last training image, and the share is not all background.
    A group with most of the images, such as a single video, gives its last frames if the others are too few.
    So does each group, where every one holds the last images of a class.
    """
    count = min(max(1, round(share * len(records))), len(records) - 1)
    classes = [set(record.objects.labels[record.objects.scored].tolist()) for record in records]
    left = Counter(label for labels in classes for label in labels)

    def labels_in(group: Group) -> Counter[int]:
        return Counter(label for index in group for label in classes[index])

    def is_spare(group: Group) -> bool:
        return all(left[label] > images for label, images in labels_in(group).items())

    def last_frames(group: Group, count: int) -> Group:
        return sorted(group, key=lambda index: _natural_order(records[index].path or ""))[-count:]

    def draw(group: Group) -> bytes:
        return hashlib.sha256(ascii((seed, min(str(records[i].id) for i in group))).encode()).digest()

    order = sorted((group for group in groups if 2 * len(group) <= len(records)), key=draw)
    chosen: list[Group] = []
    total = 0
    for group in order:
        if total + len(group) / 2 < count and is_spare(group):
            chosen.append(group)
            total += len(group)
            left.subtract(labels_in(group))
    largest = max(groups, key=len)
    if 2 * total < count and 2 * len(largest) > len(records):
        chosen.append(last_frames(largest, count - total))
    if sum(map(bool, classes)) > 1 and not any(map(labels_in, chosen)):
        with_objects = sorted(filter(labels_in, order), key=lambda group: (not is_spare(group), len(group)))
        clips = [group for group in with_objects if len(group) > 1]
        if clips and not is_spare(with_objects[0]):  # as with one clip for each class
            chosen += [
                last_frames(group, min(max(1, round(share * len(group))), len(group) - 1)) for group in clips
            ]
        else:
            chosen[-1:] = with_objects[:1] or chosen[-1:]
    return sorted(index for group in chosen or order[:1] for index in group)


def remember(records: Sequence[Record]) -> HeldOut:
    return {str(record.id): _identity(record) for record in records}


def recognise(records: Sequence[Record], held_out: HeldOut) -> set[int]:
    """Which records are the remembered files. Ids alone would not do: every export counts from 0."""
    files = {tuple(file) for file in held_out.values()}
    names = {file_name for file_name, _ in held_out.values()}

    def is_held_out(record: Record) -> bool:
        if record.source:
            return tuple(held_out.get(str(record.id), ())) == _identity(record)
        if record.path is None:
            return str(record.id) in held_out
        return name(record.path) in names and (name(record.path), checksum(record.path)) in files

    return {index for index, record in enumerate(records) if is_held_out(record)}


def record_checksum(record: Record) -> int:
    """Of an image's file and its labels, as `run.json` keeps it."""
    content = record.source.checksum if record.source else checksum(str(record.path))
    frame = repr((content, record.height, record.width, record.orientation)).encode()
    columns = [getattr(record.objects, name).tobytes() for name in CHECKSUMMED_FIELDS]
    return zlib.crc32(b"".join([frame, *columns]))


def _identity(record: Record) -> tuple[str, int]:
    """A caller's Dataset may give other pixels each time, so its items go by their index and its length."""
    if isinstance(record.source, SampleSource):
        return "", len(record.source.samples)
    return name(str(record.path)), checksum(str(record.path))


def _natural_order(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)
