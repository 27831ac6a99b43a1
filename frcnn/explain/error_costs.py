"""Measuring how much AP50 each kind of error costs, following TIDE (Bolya et al., 2020)."""

from typing import Any

import numpy as np

from frcnn.evaluation.results import ranked_by_class
from frcnn.evaluation.voc import Curve
from frcnn.explain.errors import FALSE_KINDS, IGNORED, TRUE, Judged, best_for_each_target

MEANINGS = {
    "duplicate": "a second detection of an object that was already found",
    "wrong_class": "a detection that fits an object but has the wrong class",
    "loose_box": "a detection with the right class but an inaccurate box (IoU 0.1 to 0.5)",
    "wrong_class_and_box": "a detection with the wrong class and an inaccurate box (IoU 0.1 to 0.5)",
    "background": "a detection where no object is labelled",
    "missed": "an object that was not detected, even with an inaccurate box or the wrong class",
}
CORRECTABLE = [FALSE_KINDS.index("wrong_class"), FALSE_KINDS.index("loose_box")]


def error_costs(judged: Judged, num_classes: int) -> list[dict[str, Any]]:
    """Return the AP50 that fixing each kind of error alone would gain, with the largest gain first.

    On each object that was not found, the best detection with a wrong class or a loose box is corrected.
    Other false positives are fixed by removing them, and missed objects by not counting them.
    """
    kinds, labels = judged.kinds, judged.found.labels
    unfound = judged.objects.scored & (judged.gt_scores < 0)
    near = np.flatnonzero(np.isin(kinds, CORRECTABLE))
    near = best_for_each_target(judged, near[unfound[judged.target[near]]])
    unfound[judged.target[near]] = False
    present = np.unique(judged.objects.labels[judged.objects.scored])

    def ap(kinds: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> float:
        ranked = ranked_by_class([judged.found.replace(labels=labels)], num_classes)
        counts, areas = np.bincount(judged.objects.labels[wanted], minlength=num_classes), []
        for label in present:
            own, count = kinds[ranked[label]], int(counts[label])
            found = np.cumsum(own[own != IGNORED] == TRUE)
            curve = Curve(count, found / np.arange(1, len(found) + 1), found / max(count, 1))
            areas.append(curve.ap_area() if count else 1.0)
        return sum(areas) / max(len(areas), 1)

    fixed = {"missed": ap(kinds, labels, judged.objects.scored & ~unfound)}
    for kind, name in enumerate(FALSE_KINDS):
        corrected = near[kinds[near] == kind]
        new_kinds, new_labels = np.where(kinds == kind, IGNORED, kinds), labels.copy()
        new_kinds[corrected], new_labels[corrected] = TRUE, judged.objects.labels[judged.target[corrected]]
        fixed[name] = ap(new_kinds, new_labels, judged.objects.scored)
    now = ap(kinds, labels, judged.objects.scored)
    return [{"kind": name, "ap50_gain": fixed[name] - now} for name in sorted(fixed, key=lambda n: -fixed[n])]
