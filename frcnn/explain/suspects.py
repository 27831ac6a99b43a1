"""Labels that the detections speak against. docs/report.md explains the rules.

G objects and D detections in an image.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps, shares_inside, spans
from frcnn.evaluation.voc import MATCH_IOU, judge
from frcnn.structures.instances import Instances

ON_IOU = 0.3  # from here a detection speaks of a label
LOOSE_IOUS = 0.2, 0.7
WEAK_SCORE = 0.15  # damps the margin between two low scores
UNSURE = (
    0.45  # the most suspicion of a missing or loose label, where the model is more often the one at fault
)
MIN_SUSPICION = 0.1


class Suspect(NamedTuple):
    record: Record
    result: Instances  # all the image's detections
    kind: str  # wrong_class, missing or loose
    suspicion: float  # from 0 to 1
    position: int  # among the record's objects; -1 for a missing label
    detection: int  # the one that speaks against the label


def find_suspects(records: Sequence[Record], results: Sequence[Instances], num_classes: int) -> list[Suspect]:
    """The most suspect first. Labels beyond the model's `num_classes` are never suspected."""
    verdicts = [judge(result, record.objects) for record, result in zip(records, results, strict=True)]
    true_scores = np.sort(np.concatenate([r.scores[v.true] for r, v in zip(results, verdicts, strict=True)]))
    suspects: list[Suspect] = []
    for record, result, verdict in zip(records, results, verdicts, strict=True):
        if len(result.scores) and len(true_scores):
            # A score's rank among the true detections means the same for every model.
            confidence = true_scores.searchsorted(result.scores, side="right") / len(true_scores)
            suspects += _in_image(record, result, confidence, verdict.ignored, num_classes)
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)


def suspect_row(suspect: Suspect, split: str, classes: Sequence[str]) -> dict[str, Any]:
    """In the form of `explain --json`."""
    record, result, kind, suspicion, position, detection = suspect
    box, name = result.boxes[detection].tolist(), classes[result.labels[detection]]
    return {
        "file": record.path or str(record.id),
        "split": split,
        "kind": kind,
        "class": None if position < 0 else classes[record.objects.labels[position]],
        "box": box if position < 0 else record.objects.boxes[position].tolist(),
        "suggested": box if kind == "loose" else name,
        "suspicion": round(suspicion, 4),
    }


def _in_image(
    record: Record, result: Instances, confidence: np.ndarray, ignored: np.ndarray, num_classes: int
) -> Iterator[Suspect]:
    objects, parts = record.objects, list(spans(len(record.objects.boxes), len(result.scores)))
    # Each detection's most overlap with any label, and with one of its own class.
    nearest, nearest_own, enclosed = np.zeros((3, len(result.scores)))
    for span in parts:
        ious, same = overlaps(objects.boxes[span], result.boxes), objects.labels[span, None] == result.labels
        nearest, nearest_own = np.maximum(nearest, ious.max(0)), np.maximum(nearest_own, (ious * same).max(0))
        enclosed = np.maximum(enclosed, (shares_inside(result.boxes, objects.boxes[span]) * same.T).max(1))

    for span in parts:
        ious, same = overlaps(objects.boxes[span], result.boxes), objects.labels[span, None] == result.labels
        # A detection that fits a neighbour's label says nothing against this one.
        support = (ious >= ON_IOU) * result.scores
        against = support * (~same & ~ignored & ((nearest_own < MATCH_IOU) | (nearest_own <= ious)))
        own, other = (support * same).max(1), against.max(1)
        wrong = (other - own) / (other + own + WEAK_SCORE)

        fitting = (same & (ious >= LOOSE_IOUS[0]) & (ious >= nearest_own)) * result.scores
        best = fitting.argmax(1)
        misfit = np.interp(ious[np.arange(len(best)), best], (MATCH_IOU, LOOSE_IOUS[1]), (1, 0))
        loose = UNSURE * fitting.any(1) * confidence[best] * misfit

        checked = (objects.scored & (objects.labels < num_classes))[span]
        for row in np.flatnonzero(checked & (np.maximum(wrong, loose) >= MIN_SUSPICION)).tolist():
            if wrong[row] >= loose[row]:
                kind, suspicion, detection = "wrong_class", wrong[row], against[row].argmax()
            else:
                kind, suspicion, detection = "loose", loose[row], best[row]
            yield Suspect(record, result, kind, float(suspicion), span.start + row, int(detection))

    # A box within a label of its class is more often a part of that object.
    missing = UNSURE * confidence * (1 - enclosed / 2) * ((nearest < ON_IOU) & ~ignored)
    named: list[int] = []
    for detection in sorted(np.flatnonzero(missing >= MIN_SUSPICION).tolist(), key=lambda i: -missing[i]):
        if not (overlaps(result.boxes[[detection]], result.boxes[named]) >= ON_IOU).any():
            named.append(detection)
            yield Suspect(record, result, "missing", float(missing[detection]), -1, detection)
