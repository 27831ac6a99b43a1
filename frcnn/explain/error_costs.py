"""Measuring how much AP50 each kind of error costs, following TIDE (Bolya et al., 2020)."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from frcnn.evaluation.results import ranked_by_class
from frcnn.evaluation.thresholds import MIN_OBJECTS
from frcnn.evaluation.voc import Curve
from frcnn.explain.errors import FALSE_KINDS, IGNORED, TRUE, Judged, best_for_each_target

CORRECTABLE = [FALSE_KINDS.index("wrong_class"), FALSE_KINDS.index("loose_box")]


def error_costs(judged: Judged, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return the AP50 that fixing each kind of error alone would gain, with the largest gain first.

    On each object that was not found, the best detection with a wrong class or a loose box is corrected.
    Other false positives are fixed by removing them, and missed objects by not counting them. The gain is a
    mean over the classes that have enough objects, so that one object of a rare class cannot decide it.
    """
    kinds, labels = judged.kinds, judged.found.labels
    unfound = judged.objects.scored & (judged.gt_scores < 0)
    near = np.flatnonzero(np.isin(kinds, CORRECTABLE))
    near = best_for_each_target(judged, near[unfound[judged.target[near]]])
    unfound[judged.target[near]] = False
    present, objects = np.unique(judged.objects.labels[judged.objects.scored], return_counts=True)
    in_mean = objects >= MIN_OBJECTS if (objects >= MIN_OBJECTS).any() else objects > 0

    def ap(kinds: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        ranked = ranked_by_class([judged.found.replace(labels=labels)], len(classes))
        counts, areas = np.bincount(judged.objects.labels[wanted], minlength=len(classes)), []
        for label in present:
            own, count = kinds[ranked[label]], int(counts[label])
            found = np.cumsum(own[own != IGNORED] == TRUE)
            curve = Curve(count, found / np.arange(1, len(found) + 1), found / max(count, 1))
            areas.append(curve.ap_area() if count else 1.0)
        return np.array(areas)

    fixed = {"missed": ap(kinds, labels, judged.objects.scored & ~unfound)}
    for kind, name in enumerate(FALSE_KINDS):
        corrected = near[kinds[near] == kind]
        new_kinds, new_labels = np.where(kinds == kind, IGNORED, kinds), labels.copy()
        new_kinds[corrected], new_labels[corrected] = TRUE, judged.objects.labels[judged.target[corrected]]
        fixed[name] = ap(new_kinds, new_labels, judged.objects.scored)
    now = ap(kinds, labels, judged.objects.scored)
    costs = [
        {
            "kind": name,
            "ap50_gain": float((after - now)[in_mean].sum() / max(in_mean.sum(), 1)),
            "by_class": dict(zip([classes[label] for label in present], (after - now).tolist(), strict=True)),
        }
        for name, after in fixed.items()
    ]
    return sorted(costs, key=itemgetter("ap50_gain"), reverse=True)
