"""Known answers on public datasets. These run when FRCNN_DATA names their folder."""

import json
import tarfile
from collections import Counter

import numpy as np
import pytest

from frcnn.cli.main import main
from frcnn.data.dataset import load_annotations, load_for_audit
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
