"""One image's detections in its original pixels, and their overlap with its objects."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from frcnn.structures import boxes
from frcnn.structures.instances import Instances

PAIRS = 1 << 22


def ranked_by_class(results: Sequence[Instances], num_classes: int) -> list[np.ndarray]:
    """For each class, its indices into the concatenated results, by falling score. Ties keep their order."""
    labels = np.concatenate([result.labels for result in results])
    order = np.lexsort((-np.concatenate([result.scores for result in results]), labels))
    return np.split(order, np.bincount(labels, minlength=num_classes).cumsum()[:-1])


def spans(count: int, others: int) -> Iterator[slice]:
    """Runs of `count` boxes, few enough to compare with all the `others` at once."""
    size = max(1, PAIRS // max(1, others))
    return (slice(first, first + size) for first in range(0, count, size))


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of each pair, `[A, B]`."""
    return boxes.iou(torch.from_numpy(a), torch.from_numpy(b)).numpy()


def shares_inside(a: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The share of each box of `a` that lies in each region, `[A, R]`."""
    tensor = torch.from_numpy(a)
    shared = boxes.intersection(tensor, torch.from_numpy(regions))
    return (shared / boxes.area(tensor).clamp(min=boxes.TINY)[:, None]).numpy()
