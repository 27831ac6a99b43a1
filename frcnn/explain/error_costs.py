"""The AP at IoU 0.5 that fixing each kind of error alone would gain, after TIDE (Bolya et al., 2020)."""

from typing import Any

import numpy as np

from frcnn.evaluation.results import ranked_by_class
from frcnn.evaluation.voc import Curve
from frcnn.explain.errors import FALSE_KINDS, IGNORED, TRUE, Judged, best_for_each_target

MEANINGS = {
    "duplicate": "a second box on an object that was found",
    "wrong_class": "a box on an object of another class",
    "loose_box": "a box of the right class, at IoU 0.1 to 0.5",
    "wrong_class_and_box": "a box of another class, at IoU 0.1 to 0.5",
    "background": "a box near no labelled object",
    "missed": "an object without even a loose or misnamed box",
}
CORRECTABLE = [FALSE_KINDS.index("wrong_class"), FALSE_KINDS.index("loose_box")]


def error_costs(judged: Judged, num_classes: int) -> list[dict[str, Any]]:
    """The largest gain first.

    The best wrong class or loose box on an object that was not found is corrected. Other false positives
    are removed, and so are missed objects.
    """
    kinds, labels = judged.kinds, judged.found.labels
    unfound = judged.gt_scored & (judged.gt_scores < 0)
    near = np.flatnonzero(np.isin(kinds, CORRECTABLE))
    near = best_for_each_target(judged, near[unfound[judged.target[near]]])
    unfound[judged.target[near]] = False
    present = np.unique(judged.gt_labels[judged.gt_scored])

    def ap(kinds: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> float:
        ranked = ranked_by_class([judged.found.replace(labels=labels)], num_classes)
        counts, areas = np.bincount(judged.gt_labels[wanted], minlength=num_classes), []
        for label in present:
            own, count = kinds[ranked[label]], int(counts[label])
            found = np.cumsum(own[own != IGNORED] == TRUE)
            curve = Curve(count, found / np.arange(1, len(found) + 1), found / max(count, 1))
            areas.append(curve.ap_area() if count else 1.0)
        return sum(areas) / max(len(areas), 1)

    fixed = {"missed": ap(kinds, labels, judged.gt_scored & ~unfound)}
    for kind, name in enumerate(FALSE_KINDS):
        corrected = near[kinds[near] == kind]
        new_kinds, new_labels = np.where(kinds == kind, IGNORED, kinds), labels.copy()
        new_kinds[corrected], new_labels[corrected] = TRUE, judged.gt_labels[judged.target[corrected]]
        fixed[name] = ap(new_kinds, new_labels, judged.gt_scored)
    now = ap(kinds, labels, judged.gt_scored)
    return [{"kind": name, "ap50_gain": fixed[name] - now} for name in sorted(fixed, key=lambda n: -fixed[n])]
