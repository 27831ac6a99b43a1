"""How much COCO AP depends on which images happen to be in the split: a bootstrap over images.

R resamples, I images, D detections of a class and T true ones among them.
"""

from collections.abc import Sequence
from functools import cached_property
from math import inf, sqrt
from statistics import NormalDist

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.coco import BITS, RECALLS, match, order_of_ids
from frcnn.evaluation.results import ranked_by_class, spans
from frcnn.structures.instances import Instances

RESAMPLES = 400
MIN_IMAGES = 3  # with fewer that hold objects, the noise is not known
LEVEL = 0.05


class Scored:
    """A split's detections, matched once. Two of the same records get the same resamples, and so pair up."""

    def __init__(
        self, records: Sequence[Record], results: Sequence[Instances], num_classes: int, limit: int
    ) -> None:
        order = order_of_ids(records)
        true, ignored = np.concatenate([match(results[i], records[i].objects, limit) for i in order], axis=1)
        image = np.repeat(order, [len(results[i].scores) for i in order])
        ranked = ranked_by_class([results[i] for i in order], num_classes)
        self._detections = [(image[own], true[own], ignored[own]) for own in ranked]
        gt_labels = [record.objects.labels[record.objects.scored] for record in records]
        self._objects = np.array([np.bincount(each, minlength=num_classes) for each in gt_labels], float)
        self.images = int(self._objects.any(axis=1).sum())  # that hold objects
        self.by_class = self.weighted(np.ones((1, len(records))))[0]
        self.ap = float(_class_mean(self.by_class))

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """Each class's AP `[R, classes]`, with each image counted `weights` `[R, I]` times. NaN if absent."""
        objects = weights @ self._objects
        ap = np.zeros(objects.shape)
        for label, (image, true, ignored) in enumerate(self._detections):
            for span in spans(len(weights), len(image)):
                ap[span, label] = _ap(weights[span][:, image], true, ignored, objects[span, label])
        return np.where(objects > 0, ap, np.nan)

    @cached_property
    def resampled(self) -> np.ndarray:
        """`[R, classes]`"""
        count = len(self._objects)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        return self.weighted(draws.astype(float))

    def interval(self) -> list[float] | None:
        """Of AP, at 95%."""
        half = _margin(_class_mean(self.resampled), self.images, LEVEL / 2)
        return None if half == inf else [max(0.0, self.ap - half), min(1.0, self.ap + half)]


def noise(first: Scored, second: Scored, level: float = LEVEL / 2, label: int | None = None) -> float:
    """The gain in AP, or in one class's, that chance alone exceeds with probability `level`."""
    differences = first.resampled - second.resampled
    if label is None:
        return _margin(_class_mean(differences), first.images, level)
    return _margin(differences[:, label], int((first._objects[:, label] > 0).sum()), level)


def _margin(values: np.ndarray, images: int, level: float) -> float:
    """The resamples' standard deviation times Student's t, which is taken to its first order."""
    if images < MIN_IMAGES:
        return inf
    z = NormalDist().inv_cdf(1 - level)
    return (z + (z**3 + z) / (4 * (images - 1))) * float(np.nanstd(values)) * sqrt(images / (images - 1))


def _class_mean(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def _ap(weights: np.ndarray, true: np.ndarray, ignored: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """`[R]`, from `weights` `[R, D]` and the verdicts of `match`, by falling score."""
    total, ranks = np.zeros(len(weights)), weights.cumsum(axis=1)
    for bit in BITS[0]:
        hits, skipped = np.flatnonzero(true & bit), np.flatnonzero(ignored & bit)
        found = weights[:, hits].cumsum(axis=1)
        before = np.pad(weights[:, skipped].cumsum(axis=1), ((0, 0), (1, 0)))[:, skipped.searchsorted(hits)]
        precision = found / (ranks[:, hits] - before).clip(min=1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = RECALLS.searchsorted(found / objects[:, None].clip(min=1), side="right")
        total += (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
    return total / (len(BITS[0]) * len(RECALLS))
