"""Scoring masks and rotated boxes, and their result files."""

import json
import logging
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from frcnn.data.records import Split
from frcnn.evaluation.bootstrap import Scored
from frcnn.evaluation.metrics import leading, score
from frcnn.evaluation.overlap import task_ious
from frcnn.evaluation.result_files import coco_results, devkit_files
from frcnn.evaluation.result_reader import read_results
from frcnn.evaluation.summary import log_scores
from frcnn.structures.geometry import point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_from_pixels
from frcnn.structures.shapes import Corners, Polygons, shape_column
from frcnn.utils.errors import UserError
from tests.drawn_shapes import box_of, encoded, filled, mask_scenes, rectangle, write_shapes
from tests.helpers import record, write

SIZE = (60, 100)
TRIANGLES = [np.array([[x, 10.0], [x + 20, 30], [x, 30]]) for x in (5, 35, 65)]
FLIPPED = [each[:, ::-1] + (each[0, 0] - 10, 10 - each[0, 0]) for each in TRIANGLES]  # the box's other half


def labelled(shapes, boxes=None, **options):
    made = record(boxes or [box_of(shape.parts[0]) for shape in shapes], size=SIZE, **options)
    return replace(made, objects=made.objects.replace(shapes=shape_column(shapes)))


def detected(polygons, task):
    """The scores fall in the order of the polygons."""
    boxes = np.array([box_of(each) for each in polygons], float).reshape(-1, 4)
    found = Instances(boxes=boxes, labels=np.zeros(len(boxes), int), scores=np.linspace(0.9, 0.5, len(boxes)))
    if task == "rotated":
        return found.replace(corners=np.array(polygons).reshape(-1, 4, 2))
    return found.replace(shapes=shape_column([mask_from_pixels(filled(each, SIZE)) for each in polygons]))


def scored(records, results):
    return score(Split("val", records, [1]), results, ["a"], 100)


def test_mask_scores_equal_pycocotools_with_holes_polygons_and_crowds(tmp_path):
    rng, made = np.random.default_rng(0), mask_scenes(12)
    labels = write_shapes(tmp_path / "data", val=made) / "annotations/instances_val.json"
    document, rows = json.loads(labels.read_text()), []
    shapes = [shape for _, objects in made.values() for _, shape in objects]
    for number, (row, shape) in enumerate(zip(document["annotations"], shapes, strict=True), start=1):
        row.update(id=number, iscrowd=int(number % 7 == 0))
        if row["category_id"] == 3:
            x1, y1, x2, y2 = box_of(shape)
            row["segmentation"] = [[x1, y1 - 0.4, x2 + 0.3, y2, x1, y2]]
        for _ in range(3):
            moved = np.roll(shape, rng.integers(-3, 4, 2), (0, 1))
            found = {"segmentation": encoded(moved), "score": round(rng.random(), 1)}
            rows.append({key: row[key] for key in ("image_id", "category_id", "bbox")} | found)
    labels.write_text(json.dumps(document))
    path = write(tmp_path / "found.json", json.dumps(rows))

    metrics = frcnn.evaluate(tmp_path / "data", "task=masks", detections=path)

    official = COCO(labels)
    evaluation = COCOeval(official, official.loadRes(str(path)), "segm")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ours = [metrics[f"mask_{key}"] for key in ("ap", "ap50", "ap75", "ap_small", "ar")]
    assert ours == pytest.approx(evaluation.stats[[0, 1, 2, 3, 8]], abs=1e-12)
    by_class = evaluation.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    assert [metrics["per_class"][name]["mask_ap"] for name in ("red", "green", "blue")] == pytest.approx(
        by_class
    )
    assert 0.1 < metrics["mask_ap"] < metrics["ap"] - 0.1


def test_the_masks_lead_and_the_present_keys_stay_those_of_the_boxes(caplog):
    records = [labelled([Polygons((each,)) for each in TRIANGLES[:2]])]
    results = [detected([TRIANGLES[0], FLIPPED[1]], "masks")]
    metrics = scored(records, results)
    assert metrics.items() >= {"ap": 1, "recall": 1, "threshold": 0.5, "mask_recall": 0.5}.items()
    assert metrics["mask_ap"] == leading(metrics)["per_class"]["a"]["ap"] == pytest.approx(51 / 101)
    assert Scored(records, results, 1, 100).ap == pytest.approx(51 / 101)
    with caplog.at_level(logging.INFO, "frcnn"):
        log_scores(metrics, "coco")
    assert "mask AP 0.505, mask AP50 0.505, precision 1.000, recall 0.500" in caplog.text
    assert "best F1, 0.90" in caplog.text and "box AP" in caplog.text


@pytest.mark.parametrize("found", [FLIPPED[1:] + TRIANGLES[:1], TRIANGLES[:1]])
def test_an_object_with_only_a_box_is_neither_a_missed_mask_nor_makes_a_false_one(found, caplog):
    boxes = [box_of(each) for each in TRIANGLES]
    records = [labelled([Polygons((TRIANGLES[0],)), None, None], boxes), record(boxes[:1], size=SIZE, id=1)]
    metrics = scored(records, [detected(found, "masks"), detected(TRIANGLES[::-1], "masks")])
    assert (metrics["mask_ap"], metrics["objects_with_masks"], metrics["objects"]) == (1, 1, 4)

    without_masks = scored(records[1:], [detected(TRIANGLES, "masks")])
    assert without_masks["mask_ap"] is None and leading(without_masks)["ap"] == 1
    with caplog.at_level(logging.INFO, "frcnn"):
        log_scores(metrics, "coco"), log_scores(without_masks, "coco")
    assert "Mask AP counts 1 of the 4 objects" in caplog.text and "those of the boxes" in caplog.text


def test_rotated_ious_equal_opencvs():
    rng = np.random.default_rng(0)
    found, drawn = (
        [rectangle(rng.uniform(20, 50, 2), rng.uniform(3, 40, 2), rng.uniform(0, 360)) for _ in range(count)]
        for count in (9, 7)
    )

    def iou(a, b):
        shared = cv2.intersectConvexConvex(*np.float32([a, b]))[0]
        return shared / (sum(map(cv2.contourArea, np.float32([a, b]))) - shared)

    ious = task_ious(detected(found, "rotated"), labelled([Corners(each) for each in drawn]))
    np.testing.assert_allclose(ious, [[iou(a, b) for b in drawn] for a in found], atol=1e-4)


def test_rotated_ap_uses_rectangles_and_dotas_rule_uses_what_was_drawn():
    bar, crossing = (rectangle((20, 30), (40, 6), degrees) for degrees in (45, 135))
    kite = np.array([[50.0, 10], [90, 10], [71, 30], [69, 30]])  # it fills 52.5% of its rectangle
    around_kite = rectangle((70, 19), (40, 22), 0)  # IoU 0.91 with that rectangle, and 0.48 with the kite
    difficult = rectangle((70, 50), (30, 5), 10)
    records = [labelled([Corners(bar), Corners(kite), Corners(difficult)], difficult=[2])]
    metrics = scored(records, [detected([difficult, crossing, bar, around_kite], "rotated")])
    # By upright boxes, the crossing bar is a hit. By rotated boxes: miss, hit, hit. By DOTA: miss, hit, miss.
    assert metrics["rotated_ap50"] == pytest.approx(2 / 3)
    assert metrics["ap50"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert metrics["dota_map"] == metrics["per_class"]["a"]["dota_ap"] == pytest.approx(6 * 0.5 / 11)


@pytest.mark.parametrize("orientation", [1, 6, 2])
@pytest.mark.parametrize("kind", ["masks", "rotated", "dota"])
def test_result_files_are_read_back_to_the_same_scores(kind, orientation, tmp_path):
    task = "masks" if kind == "masks" else "rotated"
    drawn = [rectangle((25 + 50 * i, 30), (36, 12), 25 + 70 * i) for i in range(2)]
    records = [labelled([Corners(each) for each in drawn], id=i) for i in range(2)]
    records = [replace(each, orientation=orientation, labelled_as_stored=orientation > 1) for each in records]
    split = Split("val", records, [1])
    results = [detected([drawn[0] + 1.2, drawn[1] - 0.7, drawn[1] + 9], task), detected([], task)]
    path = write(tmp_path / "found.json", "".join(coco_results(split, results, ["a"])))
    if kind == "dota":
        ((name, lines),) = devkit_files(split, results, ["a"])
        path = write(tmp_path / "results" / name, "".join(lines)).parent
        assert name == "Task1_a.txt"
    else:
        assert json.loads(path.read_text())[0]["area"] == pytest.approx(36 * 12, rel=0.02)
    expected = scored(records, results)
    assert scored(records, read_results(path, split, ["a"], task=task)) == expected
    assert 0.1 < leading(expected)["ap"] < 0.5


def read(tmp_path, task, *rows):
    rows = [{"image_id": 0, "category_id": 1, "score": 0.5} | row for row in rows]
    split = Split("val", [record([[0, 0, 9, 9]], size=SIZE)], [1])
    return read_results(write(tmp_path / "found.json", json.dumps(rows)), split, ["a"], task=task)[0]


def test_other_programs_shapes_are_read_without_a_box(tmp_path):
    pixels, corners = filled(TRIANGLES[0], SIZE), rectangle((30, 30), (20, 8), 30)
    assert read(tmp_path, "masks", {"segmentation": encoded(pixels)}).boxes.tolist() == [box_of(pixels)]
    found = read(
        tmp_path, "rotated", {"poly": corners.ravel().tolist()}, {"corners": [0, 0, 8, 0, 7, 2, 1, 2]}
    )
    np.testing.assert_allclose(found.corners, [corners, rectangle((4, 1), (8, 2), 0)], atol=1e-9)
    np.testing.assert_allclose(found.boxes, point_bounds(found.corners))


def test_a_file_of_another_task_is_scored_by_its_boxes_and_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "frcnn"):
        assert read(tmp_path, "masks", {"bbox": [0, 0, 9, 9]}).shapes is None
        assert read(tmp_path, "boxes", {"bbox": [0, 0, 9, 9], "poly": [0] * 8}).corners is None
    assert "have no masks, so only their boxes" in caplog.text and "add task=rotated" in caplog.text


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("masks", {"segmentation": encoded(np.ones((28, 28)))}, "28×28, but its image is 100×60"),
        ("masks", {"segmentation": {"size": SIZE, "counts": "12"}}, "do not fill its size"),
        ("masks", {"segmentation": "mask.png"}, "the segmentation "),
        ("masks", {"bbox": [0, 0, 9, 9]}, "only some of the detections have masks"),
        ("rotated", {"corners": [[0, 0], [1, 1], [2]]}, "four corners"),
        ("rotated", {"corners": ["left"] * 8}, "a corner's value"),
    ],
)
def test_a_bad_shape_is_refused_with_its_place(task, row, message, tmp_path):
    good = {"segmentation": encoded(np.ones(SIZE)), "corners": [0, 0, 8, 0, 8, 2, 0, 2]}
    with pytest.raises(UserError, match=f"found.json, detection 2: .*{message}"):
        read(tmp_path, task, good, row)
