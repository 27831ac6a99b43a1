"""Deleted once predict/ranking.py calls `copy_pairs` and `look_alike_groups`."""

import numpy as np

from frcnn.data.splits.copies import copy_pairs
from frcnn.data.splits.look_alikes import look_alike_groups
from frcnn.data.splits.signatures import SignedImages

Images = SignedImages


def matches(images: SignedImages, known: np.ndarray) -> dict[int, int]:
    return dict(copy_pairs(images.signatures, known).tolist())


def groups(images: SignedImages) -> list[list[int]]:
    return look_alike_groups(images.signatures)
