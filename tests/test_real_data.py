"""Known answers on public datasets. These run when FRCNN_DATA names their folder."""

import json
import tarfile

import numpy as np
import pytest

from frcnn.cli.main import main
from frcnn.data.dataset import load_annotations
from tests.helpers import ROOT, settings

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
    splits = report("check", CUSTOM, f"data.root={real_data / folder}")["splits"].values()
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
