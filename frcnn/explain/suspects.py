"""Finding labels that are probably wrong, by comparing them with detections. See docs/report.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from frcnn.data.records import Record
from frcnn.evaluation.overlap import MATCH_IOU, task_ious, task_pairs
from frcnn.evaluation.results import overlaps, shares_inside, spans
from frcnn.evaluation.voc import judge
from frcnn.structures.instances import Instances

ON_IOU = 0.3  # a detection is evidence about a label if their IoU is at least this
LOOSE_IOUS = 0.2, 0.7  # a label may be inaccurate if its IoU with its detection is in this range
WEAK_SCORE = 0.15  # keeps a difference between two low scores from looking large
UNSURE = 0.45  # the highest suspicion of a missing or loose label; there, the model is more often wrong
MIN_SUSPICION = 0.1


class Suspect(NamedTuple):
    """A label that is probably wrong or missing."""

    record: Record
    result: Instances  # all the image's detections
    kind: str  # wrong_class, missing or loose
    suspicion: float  # from 0 to 1
    position: int  # index into the record's objects; -1 for a missing label
    detection: int  # the index of the detection that disagrees with the label

    @property
    def box(self) -> np.ndarray:
        """The label's box, or the detection's box if the label is missing."""
        if self.position < 0:
            return self.result.boxes[self.detection]
        return self.record.objects.boxes[self.position]


def find_suspects(records: Sequence[Record], results: Sequence[Instances], num_classes: int) -> list[Suspect]:
    """Return the suspect labels, most suspicious first. Classes that the model does not know are skipped."""
    verdicts = [
        judge(result, each.objects, task_pairs(result, each))
        for each, result in zip(records, results, strict=True)
    ]
    true_scores = np.sort(np.concatenate([r.scores[v.true] for r, v in zip(results, verdicts, strict=True)]))
    suspects: list[Suspect] = []
    for record, result, verdict in zip(records, results, verdicts, strict=True):
        if len(result.scores) and len(true_scores):
            # A score's rank among the true detections means the same for every model.
            confidence = true_scores.searchsorted(result.scores, side="right") / len(true_scores)
            suspects += _in_image(record, result, confidence, verdict.ignored, num_classes)
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)


def suspect_row(suspect: Suspect, split: str, classes: Sequence[str]) -> dict[str, Any]:
    """Return the suspect as a row of `suspect_labels` in `explain --json`."""
    record, detected = suspect.record, suspect.result[[suspect.detection]]
    return {
        "file": record.path or str(record.id),
        "split": split,
        "kind": suspect.kind,
        "class": None if suspect.position < 0 else classes[record.objects.labels[suspect.position]],
        "box": suspect.box.tolist(),
        "suggested": detected.boxes[0].tolist() if suspect.kind == "loose" else classes[detected.labels[0]],
        "suspicion": round(suspect.suspicion, 4),
    }


def _in_image(
    record: Record, result: Instances, confidence: np.ndarray, ignored: np.ndarray, num_classes: int
) -> Iterator[Suspect]:
    """Yield one image's suspects. `confidence` is each detection's rank among the split's true positives."""
    objects, parts = record.objects, list(spans(len(record.objects.boxes), len(result.scores)))
    # For each detection: its highest IoU with any label, its highest IoU with a label of its own class,
    # and the largest share of it that lies inside a label of its own class.
    nearest, nearest_own, enclosed = np.zeros((3, len(result.scores)))
    for span in parts:
        ious, same = _ious(record, span, result), objects.labels[span, None] == result.labels
        nearest, nearest_own = np.maximum(nearest, ious.max(0)), np.maximum(nearest_own, (ious * same).max(0))
        enclosed = np.maximum(enclosed, (shares_inside(result.boxes, objects.boxes[span]) * same.T).max(1))

    for span in parts:
        ious, same = _ious(record, span, result), objects.labels[span, None] == result.labels
        # A detection that fits a neighbouring label is no evidence against this label.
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

    # A detection inside a label of its own class is more often a part of that object than a missing label.
    missing = UNSURE * confidence * (1 - enclosed / 2) * ((nearest < ON_IOU) & ~ignored)
    reported: list[int] = []
    for detection in sorted(np.flatnonzero(missing >= MIN_SUSPICION).tolist(), key=lambda i: -missing[i]):
        if not (overlaps(result.boxes[[detection]], result.boxes[reported]) >= ON_IOU).any():
            reported.append(detection)
            yield Suspect(record, result, "missing", float(missing[detection]), -1, detection)


def _ious(record: Record, span: slice, result: Instances) -> np.ndarray:
    """Return the task's own IoU of some labels with every detection. A crowd counts as a plain label."""
    labels = record.objects[span]
    return task_ious(result, replace(record, objects=labels.replace(crowd=np.zeros_like(labels.crowd)))).T
