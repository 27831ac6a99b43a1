"""Recognises a run's own files again, by their names and checksums and without decoding them."""

import zlib
from collections.abc import Mapping, Sequence

from frcnn.data.discovery.files import checksum
from frcnn.data.discovery.folder import name
from frcnn.data.records import Record
from frcnn.data.sample_records import SampleSource

FileIdentities = Mapping[str, tuple[str, int]]  # for each image id, the file's name and checksum
# Released run folders hold checksums of exactly these fields. With another field, they would not resume.
CHECKSUMMED_FIELDS = ("boxes", "labels", "areas", "difficult", "crowd", "usable", "ignore_boxes")


def identify(records: Sequence[Record]) -> FileIdentities:
    """Return what `recognise` needs to find these images again."""
    return {str(record.id): _identity(record) for record in records}


def recognise(records: Sequence[Record], identities: FileIdentities) -> set[int]:
    """Return the indices of the records that are the identified files, even if their ids have changed."""
    files = {tuple(file) for file in identities.values()}
    names = {file_name for file_name, _ in identities.values()}

    def is_known(record: Record) -> bool:
        if record.source:
            return tuple(identities.get(str(record.id), ())) == _identity(record)
        if record.path is None:
            return str(record.id) in identities
        return name(record.path) in names and _identity(record) in files

    return {index for index, record in enumerate(records) if is_known(record)}


def record_checksum(record: Record) -> int:
    """Return the checksum of an image's file and labels that `run.json` keeps."""
    content = record.source.checksum if record.source else checksum(str(record.path))
    frame = repr((content, record.height, record.width, record.orientation)).encode()
    columns = [getattr(record.objects, name).tobytes() for name in CHECKSUMMED_FIELDS]
    shapes = () if record.objects.shapes is None else record.objects.shapes  # corners are fitted to these
    return zlib.crc32(b"".join([frame, *columns, *(shape.as_bytes() for shape in shapes if shape)]))


def _identity(record: Record) -> tuple[str, int]:
    if isinstance(record.source, SampleSource):
        # A Dataset from Python may give other pixels on each read, so only its length can identify it.
        return "", len(record.source.samples)
    return (name(record.path), checksum(record.path)) if record.path else ("", 0)
