"""Finds the images that belong on the same side of a holdout."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from frcnn.data.discovery.folder import parent
from frcnn.data.records import Record
from frcnn.data.splits.copies import copy_pairs
from frcnn.data.splits.look_alikes import look_alike_pairs, views_overlap
from frcnn.data.splits.names import sequence_place, source_name
from frcnn.data.splits.nearest import linked_groups, select_pairs
from frcnn.data.splits.signatures import SignedImages
from frcnn.utils.errors import UserError

Group = list[int]  # indices of images


class ImageGroups(NamedTuple):
    """Four ways to divide the images into groups. Each way merges some groups of the one before it."""

    inseparable: list[Group]  # copies of one picture, and images with the same match of `data.group`
    clips: list[Group]  # also consecutive frames of a video
    scenes: list[Group]  # also any other look-alikes
    sequences: list[Group]  # also all files of a folder whose names differ only in a number


def find_groups(images: SignedImages, pattern: str | None) -> ImageGroups:
    """Return the groups of images that should stay on one side of a holdout.

    `pattern` is `data.group`. The images that it matches are not grouped by their appearance or by the
    numbers in their names.
    """
    records, signatures = images
    declared = [declared_group(record, pattern) for record in records]
    if pattern and not any(declared):
        example = f", such as {records[0].path}" if records[0].path else ""
        raise UserError(f"data.group: '{pattern}' matches no training image's path{example}. Correct it.")
    copies = copy_pairs(signatures, signatures).tolist() + _chains(enumerate(map(source_name, records)))

    places = {
        i: place for i, each in enumerate(records) if not declared[i] and (place := sequence_place(each))
    }
    in_order = sorted(places, key=lambda index: places[index].number)
    consecutive = _chains((i, (parent(str(records[i].path)), places[i].pattern)) for i in in_order)
    frames = [pair for pair in consecutive if places[pair[0]].is_video_frame]
    others = np.array([pair for pair in consecutive if not places[pair[0]].is_video_frame], int)
    frames += select_pairs(others.reshape(-1, 2), views_overlap, signatures, signatures).tolist()
    alike = [pair for pair in look_alike_pairs(signatures, signatures).tolist() if not declared[pair[0]]]
    alike = [pair for pair in alike if not declared[pair[1]]]

    links = copies + _chains(enumerate(declared))
    levels = [links, links + frames, links + frames + alike, links + alike + consecutive]
    return ImageGroups(*(linked_groups(len(records), level) for level in levels))


def declared_group(record: Record, pattern: str | None) -> tuple[str, ...] | None:
    """Return what `data.group` captures in the image's path, or its whole match if it captures nothing."""
    found = re.search(pattern, record.path) if pattern and record.path else None
    return (found.groups() or (found[0],)) if found else None


def _chains(keyed: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    """Link each index to the previous index that has the same key. An empty key links nothing."""
    previous: dict[Hashable, int] = {}
    links = []
    for index, key in keyed:
        if key and key in previous:
            links.append([previous[key], index])
        previous[key] = index
    return links
