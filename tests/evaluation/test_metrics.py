import json
import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.data.dataset import load_for_scoring
from frcnn.data.records import Split
from frcnn.evaluation import coco
from frcnn.evaluation.metrics import score
from frcnn.evaluation.result_reader import read_results
from frcnn.evaluation.voc import judge
from frcnn.structures.instances import Instances
from tests import references
from tests.helpers import coco_document, random_boxes, record, scenes, settings, write

A, B, C, NOWHERE = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [70, 70, 80, 80]


def result(boxes, labels=None, scores=None):
    """Unless given, the scores fall in the order of the boxes."""
    count = len(boxes)
    scores = np.linspace(0.9, 0.5, count) if scores is None else scores
    return Instances(
        boxes=np.array(boxes, float).reshape(-1, 4),
        scores=scores,
        labels=np.array([0] * count if labels is None else labels, int),
    )


def scored(gt, found, classes=("a",), limit=100):
    return score(Split("val", [gt], [1]), [found], classes, limit)


def test_both_voc_rules_by_hand():
    # Hit, miss, repeat, hit: the precision is 1 up to a recall of 1/3, and 1/2 up to 2/3.
    metrics = scored(record([A, B, C]), result([A, NOWHERE, A, B]))
    assert metrics["voc07_map"] == pytest.approx((4 * 1 + 3 * 0.5) / 11)
    assert metrics["voc12_map"] == pytest.approx(1 / 3 + 0.5 / 3)
    assert metrics["true_positives"] == 2


def test_a_recall_of_exactly_three_tenths_reaches_that_point():
    boxes = [[10 * i, 0, 10 * i + 5, 5] for i in range(10)]
    assert scored(record(boxes), result(boxes[:3]))["voc07_map"] == pytest.approx(4 / 11)


def test_the_order_of_the_boxes_in_memory_does_not_matter():
    found = result([A, B, C])
    assert scored(record([A, B, C]), found.replace(boxes=np.asfortranarray(found.boxes)))["ap"] == 1


def test_an_iou_of_exactly_one_half_is_a_hit():
    assert scored(record([A]), result([[0, 0, 10, 5]]))["voc12_map"] == 1


def test_difficult_objects_and_crowds_are_neither_needed_nor_wrong():
    gt = record([A, B, [40, 40, 100, 100]], difficult=[1], crowd=[2])
    metrics = scored(gt, result([B, NOWHERE, [50, 50, 60, 60], A]))
    assert [metrics[key] for key in ("voc07_map", "voc12_map", "ap", "objects")] == pytest.approx(
        [1, 1, 1, 1]
    )


def test_no_detections_score_zero_and_no_objects_score_null():
    metrics = scored(record([A]), result([]), classes=("a", "absent"))
    assert metrics["ap"] == metrics["ap50"] == metrics["voc07_map"] == metrics["voc12_map"] == 0
    assert metrics["ap_large"] is metrics["per_class"]["absent"]["ap"] is None


def test_hundreds_of_perfect_detections_score_one_under_a_limit_that_admits_them():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 100, 5) for y in range(0, 100, 5)]
    assert scored(record(boxes), result(boxes), limit=600)["ap"] == pytest.approx(1)
    assert scored(record(boxes), result(boxes), limit=100)["ar"] == pytest.approx(0.25)


@pytest.mark.parametrize("seed", range(5))
def test_the_voc_matching_agrees_with_the_devkits_loop(seed, monkeypatch):
    monkeypatch.setattr("frcnn.evaluation.results.PAIRS", 20)
    rng = np.random.default_rng(seed)
    gt = record(
        random_boxes(rng, 12, 40, 40, 8).numpy(), rng.integers(2, size=12), difficult=[0, 1, 2]
    ).objects
    found = result(random_boxes(rng, 80, 40, 40, 8).numpy(), rng.integers(2, size=80), rng.random(80))
    verdicts, taken = judge(found, gt), set()
    for i in np.argsort(-found.scores):
        ious = [references.iou(found.boxes[i], box) for box in gt.boxes] * (gt.labels == found.labels[i])
        best, hit = ious.argmax(), ious.max() >= 0.5
        assert verdicts.ignored[i] == (hit and gt.difficult[best])
        assert verdicts.true[i] == (hit and not gt.difficult[best] and best not in taken)
        taken |= {best} if hit else set()


def test_from_files_to_scores_equals_pycocotools_whatever_was_repaired(tmp_path):
    rng = np.random.default_rng(0)
    document = coco_document(scenes(12), ids=(0, 7, 90))
    rows = document["annotations"]
    rows += [dict(rows[0]), rows[1] | {"bbox": [-4, 5, 30, 30]}, rows[2] | {"bbox": [5, 5, 0, 9]}]
    for number, row in enumerate(rows, start=1):
        row.update(id=number, area=float(rng.uniform(100, 12000)), iscrowd=int(number % 9 == 0))
    detections = [
        row | {"bbox": np.abs(row["bbox"] + rng.normal(0, 2, 4)).tolist(), "score": round(rng.random(), 1)}
        for row in rows * 3
    ]
    write(tmp_path / "data/instances_val.json", json.dumps(document))
    path = write(tmp_path / "found.json", json.dumps(detections))

    dataset = load_for_scoring(settings(f"data.root={tmp_path / 'data'}"), open_images=False)
    split = dataset.splits["val"]
    metrics = score(split, read_results(path, split, dataset.classes), dataset.classes, 100)

    official = COCO(tmp_path / "data/instances_val.json")
    evaluation = COCOeval(official, official.loadRes(str(path)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    keys = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar")
    assert [metrics[key] for key in keys] == pytest.approx(evaluation.stats[[0, 1, 2, 3, 4, 5, 8]], abs=1e-12)
    assert 0.1 < metrics["ap"] < 0.9


def by_pycocotools(records, results, num_classes, limit):
    """Its precision `[IoU, recall, class, size]` and recall `[IoU, class, size]`, NaN without objects."""

    def index(rows):
        made = COCO()
        made.dataset = {
            "images": [{"id": each.id} for each in records],
            "categories": [{"id": label} for label in range(num_classes)],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, start=1)],
        }
        made.createIndex()
        return made

    def row(image, box, label, **more):
        size = box[2:] - box[:2]
        return {
            "image_id": image,
            "bbox": [*box[:2], *size],
            "category_id": label,
            "area": size.prod(),
        } | more

    gt = [  # an area in no size range has it ignore a difficult object
        row(each.id, own.boxes[i], own.labels[i], iscrowd=int(own.crowd[i]), area=area)
        for each in records
        for own in [each.objects]
        for i, area in enumerate(np.where(own.difficult, -1, own.areas))
    ]
    found = [
        row(each.id, box, label, score=score)
        for each, own in zip(records, results, strict=True)
        for box, score, label in zip(own.boxes, own.scores, own.labels, strict=True)
    ]
    evaluation = COCOeval(index(gt), index(found), "bbox")
    evaluation.params.maxDets = [limit]
    evaluation.evaluate(), evaluation.accumulate()
    return (np.ma.masked_less(evaluation.eval[key][..., 0], 0) for key in ("precision", "recall"))


@pytest.mark.parametrize("seed", range(8))
def test_every_figure_equals_pycocotools_on_crowded_images_with_ties(seed, monkeypatch):
    monkeypatch.setattr("frcnn.evaluation.results.PAIRS", 100)
    rng = np.random.default_rng(seed)

    def boxes(count):
        return random_boxes(rng, count, 160, 160, step=32 if seed % 2 else 16).numpy()

    records = [
        record(boxes(count), rng.integers(2, size=count), difficult=[0, 1], crowd=[2, 3], id=image)
        for image, count in ((7, 25), (2, 0), (9, 6), (4, 30))
    ]
    results = [
        result(boxes(n), rng.integers(3, size=n), rng.integers(5, size=n) / 5) for n in (90, 5, 0, 140)
    ]
    overall, per_class = coco.coco_scores(records, results, 4, limit=30)

    precision, recall = by_pycocotools(records, results, 4, limit=30)
    parts = [precision[..., 0], *precision[[0, 5], ..., 0], *(precision[..., i] for i in (1, 2, 3))]
    expected = [part.mean() if part.count() else None for part in (*parts, recall[..., 0])]
    assert list(overall.values()) == pytest.approx(expected, abs=1e-12) and overall["ap"] > 0
    assert [row["ap"] for row in per_class] == pytest.approx(
        precision[..., 0].mean(axis=(0, 1)).tolist(), abs=1e-12
    )


def test_memory_does_not_grow_with_images_times_classes():
    records = [record([A], [image], id=image) for image in range(200)]
    results = [result([A], [image]) for image in range(200)]
    tracemalloc.start()
    overall, _ = coco.coco_scores(records, results, 1200, limit=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert overall["ap"] == 1 and peak < 200 * 1200 * 16
