"""Estimating how much COCO AP depends on the choice of images, by resampling the images (a bootstrap).

In shapes, R is the number of resamples, I the number of images, and D the number of a class's detections.
"""

from collections.abc import Sequence
from functools import cached_property
from math import inf, sqrt
from statistics import NormalDist

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.coco import BITS, RECALLS, for_task_ap, match, order_of_ids
from frcnn.evaluation.overlap import has_mask, task_pairs
from frcnn.evaluation.results import ranked_by_class, spans
from frcnn.structures.instances import Instances

RESAMPLES = 400
MIN_IMAGES = 3  # the noise is unknown if fewer images than this have objects
LEVEL = 0.05  # the significance level


class Scored:
    """A split's detections, matched to its objects once, so that AP can be computed for any resample.

    The AP is the task's own, or that of the boxes if a split has no masks to compare detected masks with.
    The resamples depend only on the number of images, so two results for one split can be compared in pairs.
    """

    def __init__(
        self, records: Sequence[Record], results: Sequence[Instances], num_classes: int, limit: int
    ) -> None:
        if not any((has_mask(each.objects) & each.objects.scored).any() for each in records):
            results = [result.replace(shapes=None) for result in results]
        order, records = order_of_ids(records), for_task_ap(records, results)
        true, ignored = np.hstack(
            [match(results[i], records[i].objects, limit, task_pairs(results[i], records[i])) for i in order]
        )
        image = np.repeat(order, [len(results[i].scores) for i in order])
        ranked = ranked_by_class([results[i] for i in order], num_classes)
        self._detections = [(image[own], true[own], ignored[own]) for own in ranked]
        gt_labels = [record.objects.labels[record.objects.scored] for record in records]
        self._objects = np.array([np.bincount(each, minlength=num_classes) for each in gt_labels], float)
        self.images = int(self._objects.any(axis=1).sum())  # how many images have objects
        self.by_class = self.weighted(np.ones((1, len(records))))[0]
        self.ap = float(_class_mean(self.by_class))

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """Return AP `[R, classes]` if each image counts `weights` `[R, I]` times. Absent classes get NaN."""
        objects = weights @ self._objects
        ap = np.zeros(objects.shape)
        for label, (image, true, ignored) in enumerate(self._detections):
            for span in spans(len(weights), len(image)):
                ap[span, label] = _ap(weights[span][:, image], true, ignored, objects[span, label])
        return np.where(objects > 0, ap, np.nan)

    @cached_property
    def resampled(self) -> np.ndarray:
        """The AP of each class in each resample, `[R, classes]`."""
        count = len(self._objects)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        return self.weighted(draws.astype(float))

    def interval(self) -> list[float] | None:
        """Return the 95% confidence interval of AP, or None if there are too few images."""
        half = _margin(_class_mean(self.resampled), self.images, LEVEL / 2)
        return None if half == inf else [max(0.0, self.ap - half), min(1.0, self.ap + half)]


def noise(first: Scored, second: Scored, level: float = LEVEL / 2, label: int | None = None) -> float:
    """Return the difference in AP that chance alone exceeds with probability `level`.

    With `label`, the difference is in the AP of that class.
    """
    differences = first.resampled - second.resampled
    if label is None:
        return _margin(_class_mean(differences), first.images, level)
    return _margin(differences[:, label], int((first._objects[:, label] > 0).sum()), level)


def _margin(values: np.ndarray, images: int, level: float) -> float:
    """Return the standard deviation of `values` times a first-order approximation of Student's t."""
    if images < MIN_IMAGES:
        return inf
    z = NormalDist().inv_cdf(1 - level)
    return (z + (z**3 + z) / (4 * (images - 1))) * float(np.nanstd(values)) * sqrt(images / (images - 1))


def _class_mean(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def _ap(weights: np.ndarray, true: np.ndarray, ignored: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return one class's AP `[R]`, given `weights` `[R, D]` and the result of `match`, by falling score."""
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
