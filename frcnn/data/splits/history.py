"""The record of which images a model, and the models that it was fine-tuned from, have seen."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from frcnn.data.splits.signatures import NO_SIGNATURES


class History(NamedTuple):
    """The images that a model has seen. `trained` also covers the runs that it was fine-tuned from."""

    trained: np.ndarray = NO_SIGNATURES  # the signatures of the training images of all runs in the chain
    validation: np.ndarray = NO_SIGNATURES
    held_out: Mapping[str, tuple[str, int]] = {}  # the `FileIdentities` of the run's holdout, if it had one
    split: str = ""  # the name of the training split
    replaced: str = ""  # the name of a validation split that repeated the training split and was not used
    complete: bool = True  # False if some training images are not known
    picked: bool = False  # The validation score selected these weights, so `trained` includes `validation`.


def merged(signatures: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Return the signatures of both arrays. For an image that is in both, the one from `more` is kept."""
    if not len(signatures):
        return more
    return np.concatenate([signatures[~np.isin(_keys(signatures), _keys(more))], more])


def _keys(signatures: np.ndarray) -> np.ndarray:
    return signatures["checksum"].astype(np.uint64) << 32 | signatures["luma"].sum((1, 2), dtype=np.uint64)


UNTRAINED, UNKNOWN = History(), History(complete=False)
