"""One rule for writing, through the commands."""

import json
import shutil

import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.utils.outputs import written_by_frcnn
from tests.helpers import scenes, write, write_images, write_voc


def status(*words):
    return main(list(map(str, words)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def weights(trained, tmp_path):
    """In a folder of their own, which takes the default outputs."""
    shutil.copy(trained.history, tmp_path)
    return shutil.copy(trained.weights, tmp_path)


@pytest.mark.parametrize(
    ("command", "option", "mine"),
    [
        *((command, "--json", "ann.json") for command in ("check", "anchors", "eval", "explain")),
        ("check", "--out", "contact_sheet.jpg"),
        ("anchors", "--out", "on_image.png"),
        *(("eval", "--out", name) for name in ("metrics.json", "detections.json", "pictures/01.jpg")),
        ("eval", "--out", "results/comp4_det_test_red.txt"),
        ("explain", "--out", "report.html"),
        ("export", "--out", "mine.onnx"),
    ],
)
def test_a_users_file_is_refused_before_the_work(command, option, mine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    unreadable = write(tmp_path / "model.safetensors", "no weights")  # which the work would stumble on
    file = write(tmp_path / "out" / mine, "mine")
    before = contents(tmp_path)
    source = ["custom", "data.root=nowhere"] if command in ("check", "anchors") else [unreadable]
    assert status(command, *source, option, file if option == "--json" or command == "export" else "out") == 1
    assert f"{mine} would be replaced" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["eval", "explain"])
def test_a_command_repeats_and_other_settings_do_not_replace_its_results(command, weights, tmp_path):
    words = [command, weights, "--out", tmp_path / "o", "--json", tmp_path / "o/metrics-copy.json"]
    assert status(*words) == status(*words) == 0
    first = contents(tmp_path / "o")
    assert status(*words, "detection.max_detections=1") == 1
    assert contents(tmp_path / "o") == first


def test_default_outputs_go_beside_those_of_the_first_release_and_of_other_settings(weights, tmp_path):
    old = [write(tmp_path / name, "old") for name in ("report.html", "eval/VOC2007-test/metrics.json")]
    pages = [
        frcnn.explain(weights, *more, quick=True).name for more in ([], ["detection.max_detections=1"], [])
    ]
    assert pages == ["report-2.html", "report-3.html", "report-2.html"]
    metrics = frcnn.evaluate(weights)
    assert json.loads((tmp_path / "eval/VOC2007-test-2/metrics.json").read_text()) == metrics
    assert [path.read_text() for path in old] == ["old", "old"]


def test_a_second_predict_with_other_inputs_is_refused(trained, tmp_path, capsys):
    write_images(tmp_path, scenes(2))
    out = frcnn.predict(trained.path, tmp_path / "im0.png", out=tmp_path / "out")
    first = contents(out)
    assert status("predict", trained.path, tmp_path / "im1.png", "--out", out) == 1
    assert "other inputs" in capsys.readouterr().err and contents(out) == first
    assert written_by_frcnn(out) == {"im0.png.jpg", "detections.json", "counts.csv"}


def test_the_first_releases_predictions_are_kept_and_block_nothing(trained, tmp_path):
    write_images(tmp_path, scenes(1))
    write(tmp_path / "out/detections.json", "[1]")
    write(tmp_path / "out/.frcnn-predict", "detections.json 3 1\n")
    out = frcnn.predict(trained.path, [tmp_path / "im0.png"], out=tmp_path / "out")
    assert json.loads((out / "detections.json").read_text())[0]["image_id"] == "im0.png"
    assert (out / "detections-earlier.json").read_text() == "[1]"


def test_a_long_emoji_class_name_is_scored_and_read_back(weights, tmp_path):
    made = scenes(2, seed=5)
    made["im0"][1].extend(("🦦" * 70 + end, (1, 1, 9, 9)) for end in "ab")
    write_voc(tmp_path / "d", tmp_path / "d", made)
    metrics = frcnn.evaluate(weights, f"data.root={tmp_path / 'd'}", "data.val=all", out=tmp_path / "o")
    assert len(list(tmp_path.glob("o/results/*.txt"))) == 5
    again = frcnn.evaluate(tmp_path / "d", "data.val=all", detections=tmp_path / "o/results")
    assert again["ap50"] == pytest.approx(metrics["ap50"]) and again["ap50"] > 0.2
