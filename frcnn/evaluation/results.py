"""Array helpers for scoring: ranking detections, and measuring the overlap of boxes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from frcnn.structures import boxes
from frcnn.structures.instances import Instances

PAIRS = 1 << 22  # the most pairs of boxes that are compared at once


def ranked_by_class(results: Sequence[Instances], num_classes: int) -> list[np.ndarray]:
    """Return each class's indices into the concatenated results, by falling score. The sort is stable."""
    labels = np.concatenate([result.labels for result in results])
    return ranked_labels(labels, np.concatenate([result.scores for result in results]), num_classes)


def ranked_labels(labels: np.ndarray, scores: np.ndarray, num_classes: int) -> list[np.ndarray]:
    """Return each class's indices into `labels` and `scores`, by falling score. The sort is stable."""
    order = np.lexsort((-scores, labels))
    return np.split(order, np.bincount(labels, minlength=num_classes).cumsum()[:-1])


def spans(count: int, others: int) -> Iterator[slice]:
    """Split `count` boxes into slices that are small enough to compare with `others` boxes at once."""
    size = max(1, PAIRS // max(1, others))
    return (slice(first, first + size) for first in range(0, count, size))


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the IoU of each pair of boxes, `[A, B]`."""
    return boxes.iou(torch.from_numpy(a), torch.from_numpy(b)).numpy()


def shares_inside(a: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the share of each box of `a` that lies in each region, `[A, R]`."""
    tensor = torch.from_numpy(a)
    shared = boxes.intersection(tensor, torch.from_numpy(regions))
    return (shared / boxes.area(tensor).clamp(min=boxes.TINY)[:, None]).numpy()
