"""`predict --format`, and the order in which to label."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from globox import AnnotationSet
from lxml import etree
from PIL import Image

import frcnn
from frcnn.cli.main import main
from frcnn.data.dataset import load_annotations, load_for_training
from frcnn.evaluation import voc
from frcnn.evaluation.thresholds import best_threshold
from frcnn.inference.opening import open_model
from frcnn.predict.ranking import rank_images, to_candidate, uncertainty
from frcnn.predict.stream import DetectedImage
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from frcnn.weights.file import read_info
from tests.data.exports import labelme, labelstudio
from tests.helpers import as_scenes, paint, scenes, settings, write, write_images, write_voc, write_yolo
from tests.predict.test_video import write_video

FORMATS = ["coco", "yolo", "voc", "cvat", "labelstudio", "labelme"]
NEW = scenes(3, seed=7, prefix="né w") | {"empty": ((64, 64), [])}
OWN = scenes(4, seed=8, prefix="own")


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", NEW)
    return tmp_path / "photos"


def read(*roots):
    return as_scenes(load_annotations(settings(f"data.root=[{','.join(map(str, roots))}]")), "train")


def by_globox(name, folder, classes):
    found = {
        "coco": lambda: AnnotationSet.from_coco(folder / "annotations/instances_default.json"),
        "yolo": lambda: AnnotationSet.from_yolo_darknet(
            folder / "labels", image_folder=folder / "images", image_extension=".png"
        ).map_labels({str(i): each for i, each in enumerate(classes)}),
        "voc": lambda: AnnotationSet.from_pascal_voc(folder),
        "cvat": lambda: AnnotationSet.from_cvat(folder / "annotations.xml"),
        "labelme": lambda: AnnotationSet.from_labelme(folder),
    }[name]()
    shift = [1, 1, 0, 0] if name == "voc" else 0  # globox keeps VOC's pixel numbers
    return {
        Path(each.image_id).stem: (
            each.image_size[::-1],
            [(box.label, np.subtract(box.ltrb, shift)) for box in each.boxes],
        )
        for each in found
    }


@pytest.mark.parametrize("name", FORMATS)
def test_a_written_dataset_reads_back_to_the_detections(name, trained, photos, tmp_path):
    out, model = tmp_path / "out", frcnn.load(trained.path)
    assert main(["predict", str(trained.path), str(photos), "--format", name, "--out", str(out)]) == 0
    threshold = read_info(trained.weights).threshold
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())
    ranked = [row["file"] for row in csv.DictReader((out / "ranking.csv").read_text("utf-8").splitlines())]
    assert {out / each for each in ranked} == set(out.rglob("*.png"))
    for found in [read(out)] + ([] if name == "labelstudio" else [by_globox(name, out, model.classes)]):
        assert found.keys() == NEW.keys()
        assert not found["empty"][1] and sum(len(objects) for _, objects in found.values()) >= 3
        for stem, (size, objects) in found.items():
            boxes, scores, _, names = model(photos / f"{stem}.png")
            count = (scores >= threshold).sum()
            assert (size, [each for each, _ in objects]) == (NEW[stem][0], names[:count])
            assert np.allclose(np.reshape([box for _, box in objects], (-1, 4)), boxes[:count], atol=0.011)


def test_label_studio_gets_predictions_that_fit_its_config(trained, photos, tmp_path):
    out = frcnn.predict(trained.path, photos, out=tmp_path / "out", format="Label Studio", threshold=0.01)
    tasks, view = json.loads((out / "tasks.json").read_text()), etree.parse(out / "label_config.xml")
    regions = [region for task in tasks for region in task["predictions"][0]["result"]]
    assert not any("annotations" in task for task in tasks)
    model = frcnn.load(trained.path, "detection.score_threshold=0.01")
    assert sorted(region["score"] for region in regions) == pytest.approx(
        sorted(score for each in model(list(photos.iterdir())) for score in each.scores), abs=1e-4
    )
    assert {(region["from_name"], region["to_name"]) for region in regions} == {
        (view.find("RectangleLabels").get("name"), view.find("Image").get("name"))
    }
    assert view.xpath("//Label/@value") == frcnn.load(trained.path).classes


def test_training_records_the_best_threshold(trained):
    info, model = read_info(trained.weights), frcnn.load(trained.path)
    records = load_for_training(info.config).splits["val"].records
    found = model([each.path for each in records])
    results = [Instances(boxes=p.boxes, scores=p.scores, labels=p.labels) for p in found]
    best = best_threshold(voc.outcomes(records, results, len(model.classes)))
    assert info.threshold == pytest.approx(best.score, abs=1e-3)


def test_weights_without_a_threshold_use_a_half(trained, photos, tmp_path, caplog):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    with safe_open(trained.weights, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "threshold"}
    save_file(load_file(trained.weights), tmp_path / "old.safetensors", metadata)
    with caplog.at_level("INFO", "frcnn"):
        frcnn.predict(tmp_path / "old.safetensors", photos, out=tmp_path / "out", format="coco")
    assert "a score of at least 0.5 (the run records no best threshold)" in caplog.text


def test_a_second_call_keeps_corrected_labels_and_replaces_the_rest(trained, photos, tmp_path):
    out = frcnn.predict(trained.path, photos, out=tmp_path / "out", format="yolo", threshold=1)
    write(out / "labels/né w0.txt", "0 0.5 0.5 0.5 0.5\n")
    frcnn.predict(trained.path, photos, out=out, format="yolo")
    write(out / "labels/né w1.txt", "")
    frcnn.predict(trained.path, photos, out=out, format="yolo")
    found = read(out)
    assert (found["né w0"][1], found["né w1"][1]) == ([("blue", (16, 20, 48, 60))], [])
    assert found["né w2"][1] and len(found) == 4


@pytest.mark.parametrize(("name", "file"), [("cvat", "annotations.xml"), ("yolo", "classes.txt")])
def test_an_edited_file_for_the_whole_dataset_stops_a_second_call(name, file, trained, photos, tmp_path):
    out = frcnn.predict(trained.path, photos, out=tmp_path / "out", format=name)
    edited = (out / file).read_text().replace("red", "pink")
    write(out / file, edited)
    with pytest.raises(UserError, match=f"{file} would be replaced"):
        frcnn.predict(trained.path, photos, out=out, format=name)
    assert (out / file).read_text() == edited


@pytest.mark.parametrize("name", FORMATS)
def test_predictions_inside_another_dataset_are_not_its_labels(name, trained, photos, tmp_path):
    root = tmp_path / "data"
    write_yolo(root / "images", root / "labels", OWN)
    write(root / "data.yaml", "train: images\nnames: [red, green, blue]")
    out = frcnn.predict(trained.path, photos, out=root / "images/next", format=name)
    dataset = load_for_training(settings(f"data.root={root}"))
    assert as_scenes(dataset) == OWN
    assert ["uncorrected predictions" in each.cause for each in dataset.problems] == [True]
    assert read(root, out).keys() == OWN.keys() | NEW.keys()


def test_labels_beside_the_images_count_once_corrected(trained, photos):
    write_voc(photos, photos, OWN)
    before = {path: path.read_bytes() for path in photos.iterdir()}
    frcnn.predict(trained.path, photos, out=photos, format="voc")
    assert all(path.read_bytes() == content for path, content in before.items())
    assert read(photos) == OWN
    write_voc(photos, photos, corrected := {"né w0": NEW["né w0"]})
    assert read(photos) == OWN | corrected


@pytest.mark.parametrize(("name", "export"), [("labelstudio", labelstudio), ("yolo", labelme)])
def test_a_tools_export_replaces_the_predictions(name, export, trained, photos, tmp_path):
    out = frcnn.predict(trained.path, photos, out=tmp_path / "out", format=name)
    export(out, corrected := {stem: NEW[stem] for stem in ("né w0", "né w1")})
    assert read(out) == corrected


def test_images_of_one_stem_get_labels_of_their_own(trained, photos, tmp_path):
    Image.open(photos / "né w1.png").save(photos / "né w0.bmp")
    write(photos / "broken.jpg", "no image")
    for _ in range(2):
        with pytest.raises(UserError, match="1 of the 6 files could not be read"):
            frcnn.predict(trained.path, photos, out=photos / "out", format="labelme")
    found = read(photos / "out")
    assert (len(found), found["né w0"], found["né w0-2"][0]) == (5, found["né w1"], NEW["né w0"][0])


@pytest.mark.parametrize(("name", "out"), [("yolo", "out"), ("labelme", "")])
def test_the_chosen_frames_of_a_video_are_saved_with_their_labels(name, out, trained, tmp_path):
    frames = [np.array(paint((64, 96), [("red", (x, 10, x + 24, 40))])) for x in range(8, 64, 8)]
    write_video(tmp_path / "clip.mp4", frames=frames)
    for _ in range(2):
        folder = frcnn.predict(trained.path, tmp_path, out=tmp_path / out, format=name, stride=3)
    found = read(folder)
    assert sorted(found) == ["clip_000000", "clip_000003", "clip_000006"]
    assert [found[stem][1][0][1][0] for stem in sorted(found)] == pytest.approx([8, 32, 56], abs=5)
    assert len(list(tmp_path.rglob("*.jpg"))) == 3


def test_uncertainty_is_highest_at_the_threshold():
    assert uncertainty(np.array([0.2, 0.2, 0.0, 1.0]), 0.2) == pytest.approx(1)
    assert uncertainty(np.array([0.9, 0.3]), 0.5) == pytest.approx(0.4)


def test_look_alikes_and_labelled_images_are_kept_from_the_top(trained, devkit, photos):
    Image.open(photos / "né w0.png").save(photos / "copy.jpg", quality=98)
    shutil.copy(devkit / "VOC2007/JPEGImages/im1.png", photos / "trained.png")
    labelme(photos, {"né w2": NEW["né w2"]})
    doubtful = {
        "trained.png": 9,
        "né w2.png": 8,
        "né w0.png": 7,
        "copy.jpg": 6,
        "né w1.png": 5,
        "empty.png": 0,
    }
    results = {
        photos / name: Instances(
            boxes=np.tile([1.0, 1, 30, 30], (count, 1)),
            scores=np.full(count, 0.4),
            labels=np.zeros(count, int),
        )
        for name, count in doubtful.items()
    }
    candidates = [
        to_candidate(path, DetectedImage(np.array(Image.open(path)), found), 0.4)
        for path, found in results.items()
    ]
    ranking = rank_images(candidates, [photos], open_model(trained.path, []), silent)
    assert [(each.file.name, each.note) for each in ranking] == [
        ("né w0.png", ""),
        ("né w1.png", ""),
        ("empty.png", ""),
        ("copy.jpg", "looks like né w0.png"),
        ("trained.png", "labelled"),
        ("né w2.png", "labelled"),
    ]


def test_predict_ranks_without_a_format_too(trained, photos, tmp_path):
    out = frcnn.predict(trained.path, photos, out=tmp_path / "out")
    rows = list(csv.DictReader((out / "ranking.csv").read_text("utf-8").splitlines()))
    assert {Path(row["file"]).stem for row in rows} == NEW.keys()
    assert [float(row["uncertainty"]) for row in rows] == sorted(
        (float(row["uncertainty"]) for row in rows), reverse=True
    )
