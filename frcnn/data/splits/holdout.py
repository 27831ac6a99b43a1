"""Draws the training images to validate on, for a dataset that has no validation split."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

from frcnn.data.records import Record
from frcnn.data.splits.groups import Group, ImageGroups


class _Holdout:
    """The images chosen so far, with a count of the images that hold each class."""

    def __init__(self, records: Sequence[Record], share: float) -> None:
        self.classes = [set(record.objects.labels[record.objects.scored].tolist()) for record in records]
        self.totals = self.images_by_class(range(len(records)))
        self.target = min(max(1, round(share * len(records))), len(records) - 1)
        self.share, self.chosen, self.held = share, set[int](), Counter[int]()

    def images_by_class(self, group: Collection[int]) -> Counter[int]:
        return Counter(label for index in group for label in self.classes[index])

    def can_take(self, group: Group, balanced: bool = False) -> bool:
        """Return whether `group` can be held out, so that training keeps enough images of each class.

        With `balanced`, at most about 1.5 times the holdout's share of each class may be held out.
        """
        for label, count in self.images_by_class(group).items():
            total = self.totals[label]
            most = min(total - 1, max(total // 2, math.ceil(self.share * total)))
            if self.held[label] + count > (
                min(most, math.ceil(1.5 * self.share * total)) if balanced else most
            ):
                return False
        return group[0] not in self.chosen

    def take(self, group: Collection[int]) -> None:
        self.chosen.update(group)
        self.held.update(self.images_by_class(group))

    def fill(self, groups: Sequence[Group], balanced: bool = False) -> None:
        """Take each group that brings the number of images closer to the target."""
        for group in groups:
            if len(self.chosen) + len(group) / 2 < self.target and self.can_take(group, balanced):
                self.take(group)


def draw_holdout(
    records: Sequence[Record],
    groups: ImageGroups,
    share: float,
    seed: int,
    excluded: Collection[int] = (),
    required: Collection[int] = (),
) -> list[int]:
    """Return the indices of the images to hold out, which are a random `share` of the `records`.

    Where possible, the holdout has every class and consists of whole groups. An inseparable group is divided
    only if it holds all the images. An `excluded` image is held out only if every group has one. A `required`
    image is held out unless its group has an `excluded` image. The result depends on `seed`, but not on the
    order of the files.
    """
    holdout = _Holdout(records, share)
    units = [unit for unit in groups.inseparable if not any(index in excluded for index in unit)]
    units = units or groups.inseparable
    kept = {index for unit in units if any(index in required for index in unit) for index in unit}
    free = {index for unit in units for index in unit} - kept
    whole, parts = _candidates(records, groups, free, holdout, seed)
    holdout.take(kept)

    room = max(holdout.target, len(records) // 2)
    for label in sorted(holdout.totals, key=lambda label: (holdout.totals[label], label)):
        options = (
            group
            for candidates, balanced in ((whole, True), (whole, False), (parts, False))
            for group in candidates
            if any(label in holdout.classes[index] for index in group)
            and len(holdout.chosen) + len(group) <= room
            and holdout.can_take(group, balanced)
        )
        if not holdout.held[label] and holdout.totals[label] > 1:
            holdout.take(next(options, []))
    holdout.fill(whole, balanced=True)
    holdout.fill(whole)
    if 2 * sum(len(group) for group in whole if group[0] in holdout.chosen) < holdout.target - len(kept):
        holdout.fill(parts)

    if not holdout.chosen:
        smallest = min([*whole, *parts], key=lambda group: (not holdout.can_take(group), len(group)))
        holdout.take(smallest[-holdout.target :] if len(smallest) == len(records) else smallest)
    return sorted(holdout.chosen)


def _candidates(
    records: Sequence[Record], groups: ImageGroups, free: set[int], holdout: _Holdout, seed: int
) -> tuple[list[Group], list[Group]]:
    """Return the groups to hold out whole, and the parts of larger groups to use if those are too few.

    Both lists are in the order in which to try them, and hold only `free` images.
    """
    count, left = len(records), set(free)
    sequence_size = {index: len(group) for group in groups.sequences for index in group}

    def seeded(group: Group) -> bytes:
        return hashlib.sha256(ascii((seed, min(str(records[i].id) for i in group))).encode()).digest()

    # Names and looks are weak evidence of a video, so they keep only smaller groups together.
    small = min(count / 2, max(2 * holdout.target, count / 3))
    whole, parts = list[Group](), list[Group]()
    for level, limit in ((groups.sequences, small), (groups.scenes, small), (groups.clips, count / 2)):
        for group in level:
            members = [index for index in group if index in left]
            if members and len(members) <= limit and holdout.can_take(members):
                # One numbering that covers most of a dataset says nothing about which images belong together.
                cuts_sequence = len(group) < sequence_size[group[0]] <= count / 2
                (parts if cuts_sequence else whole).append(members)
                left.difference_update(members)

    # The remaining clips give their last frames, so that few held-out frames have a neighbour in training.
    from_end: dict[int, float] = {}
    for clip in groups.clips:
        if frames := sorted(left.intersection(clip), key=lambda i: _natural_order(records[i]), reverse=True):
            from_end |= {index: rank / len(frames) for rank, index in enumerate(frames)}
    ends = [unit for unit in groups.inseparable if unit[0] in left]
    ends.sort(key=lambda unit: (min(from_end[index] for index in unit), seeded(unit)))
    return sorted(whole, key=seeded), sorted(parts, key=seeded) + ends


def _natural_order(record: Record) -> str:
    """Return a key that sorts `2.jpg` before `10.jpg`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), record.path or str(record.id))
