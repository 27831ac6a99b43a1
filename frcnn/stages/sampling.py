"""Balanced random sampling with fixed shapes: each candidate gets a random key, and the highest keys win.

Shapes: B images, N candidates, S samples.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.stages.matching import Match

KEY_RANGE = 1 << 32


class Sampled(NamedTuple):
    """The sampled candidates, with the positives first. An image with too few candidates is padded."""

    indices: Tensor  # [B, S] into the candidates
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]


# A sampler takes the labelled candidates, their random keys, the sample count and the positive fraction.
Sampler = Callable[[Match, Tensor, int, float], Sampled]


def sample_randomly(match: Match, keys: Tensor, count: int, positive_fraction: float) -> Sampled:
    """Draw up to `count * positive_fraction` positives from each image, and negatives for the rest.

    The candidates with the highest `keys` are drawn. A key is at least 0 and less than `KEY_RANGE`.
    """
    candidates = keys.shape[1]

    quota = min(int(count * positive_fraction), candidates)
    last_admitted = torch.where(match.positive, keys, -1).topk(quota, dim=1).values[:, -1:]
    admitted = match.positive & (keys >= last_admitted)

    priority = torch.where(admitted, keys + KEY_RANGE, torch.where(match.negative, keys, -1))
    chosen, index = priority.topk(min(count, candidates), dim=1)
    return Sampled(index, positive=chosen >= KEY_RANGE, valid=chosen >= 0)


def sample_by_object(match: Match, keys: Tensor, count: int, positive_fraction: float) -> Sampled:
    """Draw as `sample_randomly` does, but give every object one positive before any object gets two."""
    owner = torch.where(match.positive, match.object_index, -1)
    ordered, order = (owner * KEY_RANGE + keys).sort(dim=1)
    position = torch.arange(keys.shape[1], device=keys.device)
    # A candidate's turn is its position among the candidates of the same object.
    turn = position - torch.searchsorted(ordered, ordered - ordered % KEY_RANGE)
    rank = (turn * KEY_RANGE + ordered % KEY_RANGE).argsort(dim=1)
    in_turns = torch.empty_like(keys).scatter(1, order.gather(1, rank), position.flip(0).expand_as(keys))
    return sample_randomly(match, torch.where(match.positive, in_turns, keys), count, positive_fraction)


def random_keys(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return a random 32-bit key for each of the `counters` `[B, N]`, given each image's seed in `seeds`.

    The key is a hash, so it needs no generator state and is the same on every device. The hash is
    invertible, so different counters of one image never get the same key.
    """
    return _mix(_mix(seeds % KEY_RANGE)[:, None] ^ _mix(counters))


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & (KEY_RANGE - 1)
    return x ^ (x >> 16)
