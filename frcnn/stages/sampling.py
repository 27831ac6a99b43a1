"""Balanced random sampling with fixed shapes: top-k over random keys.

B images, N candidates, S samples.
"""

from typing import NamedTuple

import torch
from torch import Tensor

KEY_RANGE = 1 << 32


class Sample(NamedTuple):
    """Positives come first. When an image has too few candidates, the rest is padding."""

    indices: Tensor  # [B, S] into the candidates
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]


def sample(positive: Tensor, negative: Tensor, keys: Tensor, count: int, positive_fraction: float) -> Sample:
    """Draw up to `count * positive_fraction` positives from each image, and fill up with negatives.

    The candidates with the highest `keys`, from `random_keys`, are the ones drawn.
    """
    candidates = positive.shape[1]

    quota = min(int(count * positive_fraction), candidates)
    last_admitted = torch.where(positive, keys, -1).topk(quota, dim=1).values[:, -1:]
    admitted = positive & (keys >= last_admitted)

    priority = torch.where(admitted, keys + KEY_RANGE, torch.where(negative, keys, -1))
    chosen, index = priority.topk(min(count, candidates), dim=1)
    return Sample(index, positive=chosen >= KEY_RANGE, valid=chosen >= 0)


def random_keys(seeds: Tensor, counters: Tensor) -> Tensor:
    """A 32-bit key for each of `counters` `[B, N]`, from the image's seed alone.

    A hash needs no generator state and is the same on every device. Each step can be undone, so different
    counters of one image never tie.
    """
    return _mix(_mix(seeds % KEY_RANGE)[:, None] ^ _mix(counters))


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & (KEY_RANGE - 1)
    return x ^ (x >> 16)
