"""Masks and rotated boxes in the outputs of `predict` and of the detector."""

import json

import numpy as np
import pytest
import supervision
from pycocotools.coco import COCO

import frcnn
from frcnn.data.dataset import load_annotations
from frcnn.predict import stream
from frcnn.predict.label_writers import WRITERS, Prelabels
from frcnn.predict.regions import Prelabelled, simple_outlines, to_regions
from frcnn.structures.instances import Instances
from frcnn.structures.masks import EMPTY_MASK, mask_from_pixels, rasterise
from frcnn.structures.shapes import shape_column
from tests.drawn_shapes import box_of, decoded, filled, mask_scenes, rectangle, rotated_scenes, write_images
from tests.helpers import settings

SIZE = 120, 200
Y, X = np.indices(SIZE) + 0.5
RING = abs(np.hypot(X - 60, Y - 60) - 35) < 15
TWO_PARTS = (np.hypot(X - 140, Y - 20) < 9) | ((X > 170) & (Y > 90))
SQUARE = (abs(X - 140) < 5) & (abs(Y - 70) < 5)
MASKS = [RING, TWO_PARTS, SQUARE]
CORNERS = [rectangle((40 + 60 * n, 60), (70, 20), degrees) for n, degrees in enumerate([30, 118, 180])]
NAMES = ["red", "green", "blue"]


def detections(shapes):
    boxes, labels = np.array([box_of(each) for each in shapes], float), np.arange(len(shapes))
    found = Instances(boxes=boxes, labels=labels, scores=np.ones(len(shapes)))
    if shapes[0].dtype == bool:
        return found.replace(shapes=shape_column([mask_from_pixels(each) for each in shapes]))
    return found.replace(corners=np.array(shapes))


@pytest.fixture
def prelabel(tmp_path, monkeypatch):
    """Pre-labels an image in which the model is made to find `shapes`, and an image with no objects."""

    def run(trained, name, shapes):
        write_images(tmp_path / "in", {"a": (SIZE, [("red", RING)]), "empty": (SIZE, [])})
        answers = iter([detections(shapes), detections(shapes)[:0]])
        monkeypatch.setattr(stream, "detect_images", lambda _, images, __: [next(answers) for _ in images])
        return frcnn.predict(trained.path, tmp_path / "in", out=tmp_path / "out", format=name)

    return run


def read_back(folder, task):
    dataset = load_annotations(settings(f"data.root={folder}", f"task={task}"))
    objects, empty = sorted((each.objects for each in dataset.splits["train"].records), key=len, reverse=True)
    assert [dataset.classes[label] for label in objects.labels] == NAMES and not len(empty)
    return objects


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def assert_same_corners(found, expected=CORNERS):
    for own, corners in zip(found, expected, strict=True):
        assert min(abs(np.roll(own, start, 0) - corners).max() for start in range(4)) < 0.02


@pytest.mark.parametrize("name", ["coco", "yolo", "cvat", "labelstudio", "labelme"])
def test_masks_read_back_with_their_holes_and_parts(name, prelabel, trained_masks):
    objects = read_back(prelabel(trained_masks, name, MASKS), "masks")
    for shape, mask in zip(objects.shapes, MASKS, strict=True):
        assert iou(rasterise(shape, (0, 0, *SIZE[::-1])), mask) > 0.96


@pytest.mark.parametrize("name", ["coco", "yolo", "dota", "cvat", "labelstudio", "labelme"])
def test_rotated_boxes_read_back(name, prelabel, trained_rotated):
    assert_same_corners(read_back(prelabel(trained_rotated, name, CORNERS), "rotated").corners)


def test_pycocotools_reads_the_polygons(prelabel, trained_masks):
    coco = COCO(prelabel(trained_masks, "coco", MASKS) / "annotations/instances_default.json")
    for row, mask in zip(coco.dataset["annotations"], MASKS, strict=True):
        pixels = decoded(coco.annToRLE(row))
        assert iou(pixels, mask) >= 0.97 and row["area"] == pixels.sum()


def test_supervision_reads_the_rotated_boxes(prelabel, trained_rotated):
    out = prelabel(trained_rotated, "yolo", CORNERS)
    paths = (str(out / name) for name in ("images", "labels", "data.yaml"))
    found = supervision.DetectionDataset.from_yolo(*paths, is_obb=True).annotations[str(out / "images/a.png")]
    np.testing.assert_allclose(found["xyxyxyxy"], CORNERS, atol=0.51)


@pytest.mark.parametrize("name", ["voc", "dota"])
def test_a_format_without_masks_gets_boxes_and_says_so(name, prelabel, trained_masks, caplog):
    boxes = read_back(prelabel(trained_masks, name, [SQUARE] * 3), "boxes").boxes
    assert boxes.tolist() == [[135, 65, 145, 75]] * 3 and "cannot hold the shapes" in caplog.text


def files(name, found, task):
    image = Prelabelled("a.png", *SIZE, to_regions(found, ["red car"], SIZE))
    return dict(WRITERS[name].files(Prelabels([image], ["red car"], task)))


def test_each_tool_gets_its_own_convention_for_a_box_worked_by_hand():
    found = detections([np.array([[50.0, 12], [90, 42], [84, 50], [44, 20]])])  # 50 by 10, turned by 36.87°
    assert (
        'xtl="42.0" ytl="26.0" xbr="92.0" ybr="36.0" rotation="36.8699"'
        in files("cvat", found, "rotated")["annotations.xml"]
    )
    value = json.loads(files("labelstudio", found, "rotated")["tasks.json"])[0]["predictions"][0]["result"][
        0
    ]["value"]
    assert list(value.values())[:5] == pytest.approx([25, 10, 25, 100 / 12, 36.8699])
    line = "50.00 12.00 90.00 42.00 84.00 50.00 44.00 20.00 red-car 0\n"
    assert files("dota", found, "rotated")["labelTxt/a.txt"] == line


def test_a_box_that_leaves_the_image_is_written_as_the_tools_accept_it():
    found = detections([rectangle((195, 110), (60, 30), -40)])
    values = [float(word) for word in files("yolo", found, "rotated")["labels/a.txt"].split()[1:]]
    assert len(values) == 8 and max(values) == 1
    value = json.loads(files("labelstudio", found, "rotated")["tasks.json"])[0]["predictions"][0]["result"][
        0
    ]["value"]
    assert max(value["x"], value["y"]) < 100


def test_an_empty_mask_is_written_as_the_outline_of_its_box():
    found = detections([SQUARE]).replace(shapes=shape_column([EMPTY_MASK]))
    points = np.array(files("yolo", found, "masks")["labels/a.txt"].split()[1:], float).reshape(-1, 2)
    assert len(points) == 5 and (filled(points * SIZE[::-1], SIZE) == SQUARE).all()


def test_an_outline_has_few_vertices_unless_that_would_distort_a_thin_mask():
    disc, crack = np.hypot(X - 60, Y - 60) < 50, abs(Y - 60 - 20 * np.sin(X / 30)) < 1.2
    assert len(simple_outlines(mask_from_pixels(disc), SIZE)[0]) < 50
    assert iou(filled(simple_outlines(mask_from_pixels(crack), SIZE)[0], SIZE), crack) >= 0.97


def test_masks_are_the_same_in_python_and_in_the_json(trained_masks, tmp_path):
    write_images(tmp_path, scenes := mask_scenes(1))
    found = frcnn.load(trained_masks.path)(tmp_path / "im0.png")
    rows = json.loads(
        (frcnn.predict(trained_masks.path, tmp_path, out=tmp_path) / "detections.json").read_text()
    )
    assert found.masks.dtype == bool and found.corners is None
    np.testing.assert_array_equal([decoded(row["segmentation"]) for row in rows], found.masks)
    assert [row["area"] for row in rows] == found.masks.sum((1, 2)).tolist()
    assert max(iou(found.masks[0], mask) for _, mask in scenes["im0"][1]) > 0.5
    np.testing.assert_array_equal(found[::2].to_supervision().mask, found.masks[::2])
    nothing = frcnn.load(trained_masks.path, "detection.score_threshold=1")(tmp_path / "im0.png")
    assert nothing.masks.shape == (0, *scenes["im0"][0]) and len(nothing.to_supervision()) == 0


def test_corners_are_the_same_in_python_and_in_the_json(trained_rotated, tmp_path):
    write_images(tmp_path, rotated_scenes(1))
    found = frcnn.load(trained_rotated.path)(tmp_path / "im0.png")
    rows = json.loads(
        (frcnn.predict(trained_rotated.path, tmp_path, out=tmp_path) / "detections.json").read_text()
    )
    assert len(found) and found.masks is None
    np.testing.assert_allclose([row["corners"] for row in rows], found.corners, atol=1e-3)
    np.testing.assert_array_equal(found[0].to_supervision()["xyxyxyxy"], found.corners[:1])
