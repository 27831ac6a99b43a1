import numpy as np
import pytest

from frcnn.explain.suspects import find_suspects, suspect_row
from frcnn.structures.instances import Instances
from scripts.plant_label_faults import ours, plant, precision
from tests.helpers import record

A, B, C, D = ([x, 0, x + 20, 20] for x in (0, 30, 60, 90))


def suspects(gt, *detections, num_classes=2):
    boxes, scores, labels = map(np.array, zip(*detections, strict=True))
    found = Instances(boxes=boxes, scores=scores, labels=labels)
    found = find_suspects([gt], [found.replace(boxes=found.boxes.astype(float))], num_classes)
    rows = [suspect_row(each, "val", ["cat", "dog", "new"]) for each in found]
    return [(row["kind"], row["box"], row["suggested"]) for row in rows]


def test_each_kind_by_hand():
    loose = [60, 0, 90, 30]
    found = suspects(record([A, B, loose]), (A, 0.7, 0), (B, 0.9, 1), (C, 0.8, 0), (D, 0.8, 1), (D, 0.7, 0))
    assert found == [("wrong_class", B, "dog"), ("loose", loose, C), ("missing", D, "dog")]


def test_labels_that_are_merely_hard_or_unknown_are_not_suspected():
    rider, mount = [0, 0, 20, 20], [0, 5, 20, 25]
    gt = record([rider, mount, B, C, [90, 0, 200, 99]], labels=[0, 1, 2, 0, 0], difficult=[3], crowd=[4])
    assert suspects(gt, (mount, 0.9, 1), (B, 0.9, 0), (C, 0.9, 1), (D, 0.9, 0)) == []


@pytest.mark.parametrize("kind", ["wrong_class", "missing", "loose"])
def test_a_perfect_model_finds_the_planted_faults(kind):
    boxes = np.array([[20 + 60 * i, 20, 40 + 60 * i, 40] for i in range(10)], float)
    records = [record(boxes, np.arange(10) % 3, size=(99, 999), id=i) for i in range(20)]
    results = [
        Instances(boxes=boxes, scores=np.full(10, 0.9), labels=each.objects.labels) for each in records
    ]
    changed, planted = plant(records, kind, 3, seed=0)
    assert len(planted) == 10 and ours(records, results, 3, None) == []
    assert precision(ours(changed, results, 3, kind), planted, kind) >= 0.9
