import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch

import frcnn
from frcnn.cli.main import COMMANDS, main
from tests.helpers import ROOT, TINY, scenes, write, write_coco, write_voc

VOC, CUSTOM = str(ROOT / "configs/voc.yaml"), str(ROOT / "configs/custom.yaml")


def test_the_tools_train_and_then_score_the_newest_run(devkit, tmp_path):
    def tool(name, *words):
        command = [sys.executable, ROOT / "tools" / f"{name}.py", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    before_the_first_step, speed, _ = tool(
        "train", VOC, *TINY, f"data.root={devkit}", "train.steps=2"
    ).partition("img/s")
    assert speed and len(before_the_first_step.splitlines()) <= 15
    (run,) = (tmp_path / "runs").iterdir()
    shown = tool("eval")
    assert run.name in shown
    assert "VOC07 AP" in shown
    assert "AP50" in shown and "precision" in shown and "recall" in shown


def test_eval_repeats_the_runs_figures_and_its_result_files_score_the_same(trained, tmp_path):
    expected, out = json.loads(trained.metrics.read_text()), tmp_path / "out"

    def metrics(*words):
        assert main(["eval", *map(str, words), "--json", str(tmp_path / "m.json")]) == 0
        return json.loads((tmp_path / "m.json").read_text())

    assert metrics(trained.path, "--out", out) == expected
    assert (out / "pictures/01.jpg").exists()
    for source in (out / "results", out / "detections.json"):
        again = metrics(trained.config, "--detections", source)
        assert [again[key] for key in ("ap", "voc07_map")] == pytest.approx(
            [expected["ap"], expected["voc07_map"]]
        )


def test_eval_matches_classes_by_name_and_writes_the_datas_own_ids(trained, tmp_path):
    made = scenes(5, seed=1, prefix="test")
    write_coco(tmp_path / "data", tmp_path / "data/instances_val.json", made, ids=(0, 9, 4))
    weights = shutil.copy(trained.weights, tmp_path)
    assert main(["eval", str(weights), f"data.root={tmp_path / 'data'}"]) == 0
    (out,) = (tmp_path / "eval").glob("val-*")
    assert (
        json.loads((out / "metrics.json").read_text())["ap"] == json.loads(trained.metrics.read_text())["ap"]
    )
    assert {row["category_id"] for row in json.loads((out / "detections.json").read_text())} == {0, 4, 9}


def test_overrides_may_follow_a_bare_eval_and_its_options(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.path.parents[1])
    assert main(["eval", "detection.max_detections=1", "--out", str(tmp_path), "eval.pictures=0"]) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["max_detections"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "vocc.yaml"], "does not exist"),
        (["train", CUSTOM], "Add data.root=PATH"),
        (["train", VOC, "data.root=nowhere"], "nowhere does not exist"),
        (["train", VOC, "data.root=.", "train.epoch=1"], "Did you mean 'train.epochs'"),
        (["train", VOC, "data.root=.", "model.backbone=resnett50"], "Did you mean 'resnet50'"),
        (["train", VOC, "data.root=.", "device=cuda"], "device=auto or cpu"),
        (["train", VOC, "data.root=.", "precision=fp16"], "needs a GPU"),
        (["train", VOC, "data.root=."], "No annotations"),
        (["train", "."], "No annotations"),
        (["train", VOC, "--resume", "."], "--out PATH"),
        (["eval"], "no trained run"),
        (["eval", "."], "has no model.safetensors"),
        (["eval", VOC], "is a config"),
        (["eval", "--detections", "x"], "eval CONFIG --detections"),
    ],
)
def test_a_mistake_is_a_short_error_that_leaves_nothing_behind(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(words) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_never_overwritten(devkit, tmp_path, capsys):
    write(tmp_path / "model.safetensors", "precious")
    assert main(["train", VOC, *TINY, f"data.root={devkit}", "--out", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_eval_never_replaces_a_runs_own_metrics(trained, capsys):
    assert main(["eval", str(trained.path), "--out", str(trained.path)]) == 1
    assert "would be replaced" in capsys.readouterr().err


def test_a_class_name_is_shown_as_text(tmp_path, capsys):
    name = "[red]a[/b]\x9b2J"
    write_voc(tmp_path / "d", tmp_path / "d", {key: ((64, 64), [(name, (5, 5, 30, 30))]) for key in "ab"})
    assert main(["check", CUSTOM, f"data.root={tmp_path / 'd'}", "--out", str(tmp_path)]) == 0
    assert "[red]a[/b]\\x9b2J" in capsys.readouterr().out


def test_the_version_is_printed_without_importing_torch():
    code = "import sys, atexit, frcnn.cli.main as cli; atexit.register(lambda: print('torch' in sys.modules))"
    command = [sys.executable, "-c", f"{code}; cli.main(['--version'])"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert printed.splitlines() == [f"frcnn {frcnn.__version__}", "False"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_shows_debug_messages_only_with_verbose(name, monkeypatch, capsys):
    monkeypatch.setattr(COMMANDS[name], "run", lambda *_: logging.getLogger("frcnn.any").debug("a detail"))
    assert (main([name, "PATH"]), capsys.readouterr().out) == (0, "")
    assert (main([name, "PATH", "--verbose"]), capsys.readouterr().out) == (0, "a detail\n")
