"""Known answers on public datasets. These run when FRCNN_DATA names their folder."""

import json
import os
import tarfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from frcnn.cli.main import main
from frcnn.data.dataset import load_annotations, load_for_audit
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_area, pixel_window
from tests.helpers import ROOT, as_scenes, settings

CUSTOM = ROOT / "configs/custom.yaml"


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        assert main([*map(str, words), "--json", "report.json"]) == status
        return json.loads((tmp_path / "report.json").read_text())

    return run


def unpacked(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder / archive.name.partition(".")[0]


def test_the_devkits_voc07_scores(real_data, report, tmp_path):
    root = unpacked(real_data / "voc07_full.tar.xz", tmp_path)
    metrics = report("eval", ROOT / "configs/voc.yaml", "--detections", root / "results", f"data.root={root}")
    assert [metrics["voc07_map"], metrics["voc12_map"]] == pytest.approx([0.721880, 0.743876], abs=1e-5)


def test_cocoapis_scores(real_data, report):
    root = real_data / "coco_eval"
    metrics = report("eval", CUSTOM, "--detections", next(root.glob("*results.json")), f"data.root={root}")
    assert [metrics["ap"], metrics["ap50"], metrics["ap75"]] == pytest.approx([0.505, 0.697, 0.573], abs=5e-4)


@pytest.mark.parametrize(
    ("folder", "images", "boxes"),
    [
        ("VOCdevkit", [300, 100], None),
        ("bccd", [205, 87, 72], 4888 - 2),
        ("funsd", [149, 50], 22512 + 8973),
        ("nuclei", [200, 60], 5583 + 1731),
        ("coco", [50, 50], None),
        ("messy/rods", [63, 18, 10], None),
        ("messy/roboflow", [24, 8, 4], None),
        ("messy/size_zero", [9, 1], None),
        ("messy/no_objects", [3, 1], 0),
        ("messy/vott", [8, 2], None),
    ],
)
def test_the_published_counts(folder, images, boxes, real_data, report):
    status = 1 if boxes == 0 else 0  # a dataset without objects cannot be trained on
    splits = report("check", CUSTOM, f"data.root={real_data / folder}", status=status)["splits"].values()
    assert [split["images"] for split in splits] == images
    assert boxes in (None, sum(split["boxes"] for split in splits))


def test_the_unmatched_test_labels_of_rods_are_named(real_data, report):
    problems = report("check", CUSTOM, f"data.root={real_data / 'messy/rods'}")["problems"]
    assert sum("labels/test/" in problem["file"] for problem in problems) == 10


def test_wrong_sizes_stop_the_run(real_data, report):
    problems = report("check", CUSTOM, f"data.root={real_data / 'messy/wrong_size'}", status=1)["problems"]
    assert sum(problem["fatal"] for problem in problems) == 22


def test_wider_faces_ratios_clusters_and_fit(real_data, report, tmp_path):
    root = unpacked(real_data / "wider_face.tar.xz", tmp_path)
    figures = report("anchors", CUSTOM, f"data.root={root}", "-k", "25")
    records = load_annotations(settings(f"data.root={root}")).splits["train"].records
    shapes = np.concatenate([each.objects.boxes[:, 2:] - each.objects.boxes[:, :2] for each in records])
    sides = np.concatenate([[(each.width, each.height)] * len(each.objects.boxes) for each in records])

    def medians(shapes):
        return [np.median(each[:, 1] / each[:, 0]) for each in (shapes, shapes / sides)]

    # The published ratios take a side as xmax - xmin. VOC's rule, and so frcnn, includes the last pixel.
    assert len(shapes) == 144_027
    assert medians(shapes - 1) == pytest.approx([1.26, 1.80], abs=0.005)
    assert list(figures["median_ratio"].values()) == pytest.approx(medians(shapes), abs=0.005)
    assert figures["clusters"]["mean_iou"] > 0.859
    assert figures["fitted"]["reach50"] >= 0.97


def test_the_fit_reaches_funsds_words(real_data, report):
    figures = report("anchors", CUSTOM, f"data.root={real_data / 'funsd'}", "input.short_side=512")
    assert figures["current"]["reach50"] < 0.1
    assert figures["fitted"]["reach50"] >= 0.9


@pytest.mark.parametrize(
    ("folder", "images", "boxes", "image", "name", "box"),
    [
        ("labelme", 3, 23, "birds", "bird", (225.44, 47.47, 513.16, 641.33)),
        ("cvat", 4, 23, "birds", "bird", (569.07, 107.52, 816.63, 500.41)),
        ("labelme_xml", 4, 23, "birds", "bird", (569.07, 107.52, 816.63, 500.41)),
        ("via", 4, 23, "strawberry", "strawberry", (144, 425, 190, 479)),
        ("labelstudio", 5, 5, "download (1)", "aberta", (22.5, 22.5, 202.5, 202.5)),
        ("tfcsv", 6, 14, "cam_image45", "jack", (739, 166, 899, 403)),
        ("kitti", 7, 28, "000000", "Pedestrian", (712.4, 143, 810.73, 307.92)),
        ("createml", 6, 14, "dd0ae68f", "B20", (290, 119.5, 362, 198.5)),
        ("hf_imagefolder", 8, 12, "000766", "1", (83, 174, 195, 331)),
        ("yolo_obb", 7, 48, "P0193", "tennis court", (218, 86, 322, 294)),
    ],
)
def test_the_labelling_tools_exports(folder, images, boxes, image, name, box, real_data):
    dataset = load_for_audit(settings(f"data.root={real_data / 'exports' / folder}"))
    found = as_scenes(dataset, *dataset.splits)
    assert not any(problem.fatal for problem in dataset.problems)
    assert (len(found), sum(len(objects) for _, objects in found.values())) == (images, boxes)
    (objects,) = (objects for stem, (_, objects) in found.items() if stem.startswith(image))
    assert (name, pytest.approx(box, abs=0.01)) in objects


@pytest.mark.parametrize(
    ("folder", "overrides", "images", "boxes"),
    [
        ("studio_yolo_category_order", [], 10, {"washer": 10, "bolt": 4}),
        ("studio_coco_two_annotators", [], 10, {"tin": 10}),
        ("studio_yolo_without_images", [], 10, {"tin": 10}),
        ("studio_coco_without_images", [], 10, {"tin": 10}),
        ("added_class_same_photos", [], 10, {"helmet": 10, "vest": 10}),
        ("frames_never_labelled", ["data.on_empty=skip"], 6, {"parcel": 6}),
        ("ignored_regions_as_a_class", ["data.ignore=[ignored regions]"], 12, {"car": 12}),
        ("polygon_in_two_parts", [], 10, {"cable": 10}),
        ("visdrone_text", [], 12, {"car": 12}),
        ("cvat_for_video", [], 20, {"forklift": 20, "worker": 12}),
    ],
)
def test_the_reported_inputs(folder, overrides, images, boxes, real_data):
    dataset = load_for_audit(settings(f"data.root={real_data / 'reported' / folder}", *overrides))
    records = [record for split in dataset.splits.values() for record in split.records]
    assert not any(problem.fatal for problem in dataset.problems)
    assert len(records) == images
    assert Counter(dataset.classes[label] for record in records for label in record.objects.labels) == boxes


def shapes_of(root, task):
    """Return the dataset's records by the stems of their images."""
    dataset = load_for_audit(settings(f"data.root={root}", f"task={task}"))
    records = [record for split in dataset.splits.values() for record in split.records]
    assert len(records) == 1 or not any(problem.fatal for problem in dataset.problems)
    return {Path(record.path).stem: record for record in records}


def area_and_box(record, index):
    shape, size = record.objects.shapes[index], (record.height, record.width)
    return mask_area(shape, size), pixel_window(shape, size)


@pytest.mark.parametrize(
    ("folder", "images", "objects", "image", "index", "area", "box"),
    [
        ("yolo_seg", 6, 20, "pic-140-", 0, 27_900, (273, 266, 615, 379)),
        ("voc_seg", 5, 13, "000032", 0, 4083, (105, 106, 375, 183)),
        ("via_balloon", 3, 5, "5555705118_", 0, 76_456, (247, 32, 536, 382)),
        ("cvat_mask", 1, 1, "apple", 0, 531_717, (540, 682, 1363, 1566)),
        ("labelstudio_polygon", 3, 22, "7e8e86e1-", 5, 152, (712, 463, 727, 481)),
        ("labelstudio_brush", 2, 5, "374770ff-", 0, 133, (326, 450, 810, 510)),
    ],
)
def test_real_masks(folder, images, objects, image, index, area, box, real_data):
    records = shapes_of(real_data / "shapes" / folder, "masks")
    assert len(records) == images
    assert sum(sum(map(bool, record.objects.shapes)) for record in records.values()) == objects
    (record,) = (record for stem, record in records.items() if stem.startswith(image))
    assert area_and_box(record, index) == (area, box)


def test_the_masks_of_nuclei_are_read_with_the_images_of_a_second_root(real_data):
    records = shapes_of(f"[{real_data / 'nuclei_masks'},{real_data / 'nuclei'}]", "masks")
    found = [area_and_box(each, index) for each in records.values() for index in range(len(each.objects))]
    assert (len(records), sum(area for area, _ in found)) == (260, 1_012_923 + 315_264)
    assert [list(box) for _, box in found] == [
        box for each in records.values() for box in each.objects.boxes.tolist()
    ]


def test_penn_fudan(real_data):
    root = Path(os.environ.get("FRCNN_PENN_FUDAN", real_data / "PennFudanPed"))
    if not root.is_dir():
        pytest.skip("set FRCNN_PENN_FUDAN to the folder PennFudanPed")
    records = shapes_of(root, "masks")
    areas = np.concatenate([record.objects.areas for record in records.values()])
    assert (len(records), len(areas), areas.sum()) == (170, 423, 5_822_482)
    assert area_and_box(records["FudanPed00001"], 0) == (11_241, (159, 181, 302, 431))


@pytest.mark.parametrize(
    ("folder", "images", "objects", "difficult", "image", "drawn"),
    [
        ("ships", 474, 1273, 0, "000009", [131, 90, 204, 86, 202, 101, 133, 105]),
        ("shapes/dota", 3, 655, 19, "P0706", [1054, 1028, 1063, 1011, 1111, 1040, 1112, 1062]),
        (
            "shapes/rolabelimg",
            4,
            4,
            0,
            "200001",
            [585.34, 255.89, 543.52, 370.17, 1.22, 171.73, 43.04, 57.44],
        ),
        (
            "shapes/labelstudio_rotated",
            3,
            25,
            0,
            "image2",
            [24.66, 334.8, 333.7, 252.8, 381.84, 434.19, 72.8, 516.2],
        ),
        ("exports/yolo_obb", 7, 48, 0, None, None),
    ],
)
def test_real_rotated_boxes(folder, images, objects, difficult, image, drawn, real_data):
    records = shapes_of(real_data / folder, "rotated")
    every = Instances.concatenate([record.objects for record in records.values()])
    assert (len(records), len(every), every.difficult.sum()) == (images, objects, difficult)
    for corners, shape in zip(every.corners.astype(np.float32), every.shapes, strict=True):
        if shape:
            points = shape.parts[0].astype(np.float32)
            assert cv2.contourArea(corners, True) == pytest.approx(
                np.prod(cv2.minAreaRect(points)[1]), rel=1e-3
            )
    if image:
        assert records[image].objects.shapes[0].points.ravel() == pytest.approx(drawn, abs=0.01)
    assert sum(len(each.objects) for each in shapes_of(real_data / folder, "boxes").values()) == objects
