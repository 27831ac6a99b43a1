"""The runs in tests/fixtures were written by earlier releases. They must never be written again."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import frcnn
from frcnn.cli.main import main
from frcnn.weights.file import read_info, shareable_copy
from frcnn.weights.history import find_history
from tests.helpers import ROOT, write
from tests.weights.test_privacy import assert_shareable

PRIVATE = ("/tmp/fx", "im11", "holdout")
only_format_2 = pytest.mark.parametrize("old", ["format2"], indirect=True)


@pytest.fixture(params=["format1", "format2"])
def old(request, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "old")


def assert_predicts_what_it_did(model, old):
    expected = json.loads((old / "prediction.json").read_text())
    boxes, scores, _, names = frcnn.load(model)(old / "data/images/im1.png")
    np.testing.assert_allclose(boxes[:3], expected["boxes"], atol=1e-2)
    np.testing.assert_allclose(scores[:3], expected["scores"], atol=1e-4)
    assert names[:3] == expected["names"]


def assert_scores_what_it_did(model, old):
    now = frcnn.evaluate(model, f"data.root={old / 'data'}", out=old / "scores")
    then = json.loads((old / "run/metrics.json").read_text())
    assert (now["images"], now["trained_on"]) == (then["images"], 0)
    assert now["ap"] == pytest.approx(then["ap"], abs=1e-3)


def test_it_predicts_and_scores_what_it_did(old):
    assert_predicts_what_it_did(old / "run", old)
    assert_scores_what_it_did(old / "run", old)


@only_format_2
def test_its_export_predicts_and_scores_what_the_weights_did(old):
    pytest.importorskip("onnxruntime")
    assert_predicts_what_it_did(old / "run/model.onnx", old)
    assert_scores_what_it_did(old / "run/model.onnx", old)


@only_format_2
def test_its_thumbnails_still_find_copies_that_were_saved_again(old):
    for image in (old / "data/images").iterdir():
        Image.open(image).point(lambda level: level + 1).save(image)
    assert frcnn.evaluate(old / "run", f"data.root={old / 'data'}", "data.val=all")["trained_on"] == 12
    scores = frcnn.evaluate(old / "run", f"data.root={old / 'data'}")
    assert (scores["split"], scores["images"]) == ("holdout", 3)


def test_it_resumes_to_the_weights_that_it_reached(old):
    run, weights = old / "run", old / "run/model.safetensors"
    expected = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    weights.unlink()  # its one checkpoint is from six steps before the end
    (run / "metrics.json").unlink()
    assert main(["train", str(run / "config.yaml"), f"data.root={old / 'data'}", "--resume"]) == 0
    torch.testing.assert_close(load_file(weights), expected, atol=1e-4, rtol=1e-3)
    for file in run.glob("*.safetensors"):
        assert_shareable(file, *PRIVATE, str(old))
        assert len(find_history(read_info(file)).trained) == (15 if file.stem == "best" else 12)


def test_it_resumes_twice_from_a_shipped_config_that_has_changed_since(old):
    """Its limits may come from validation labels, and its holdout from another rule. Both stay."""
    run = old / "run"
    before = (run / "holdout.json").read_text()
    for _ in range(2):
        (run / "metrics.json").unlink()
        frcnn.train("custom", f"data.root={old / 'data'}", "device=cpu", out=run, resume=True)
        assert json.loads((run / "holdout.json").read_text()).keys() == json.loads(before).keys()
    assert json.loads((run / "run.json").read_text())["format_version"] == 3


def test_a_clean_copy_predicts_the_same_and_holds_nothing_private(old):
    copy = write(old / "clean.safetensors", shareable_copy(old / "run/model.safetensors"))
    assert_shareable(copy, *PRIVATE)
    assert_predicts_what_it_did(copy, old)


@only_format_2
def test_fine_tuning_keeps_its_history_in_the_run_folder_only(old):
    run = frcnn.train(old / "run", f"data.root={old / 'data'}", "train.steps=1", out=old / "tuned")
    assert_shareable(run / "model.safetensors", *PRIVATE, str(old))
    assert json.loads((run / "holdout.json").read_text()).keys() == {"im11", "im13", "im3"}


@only_format_2
def test_it_resumes_without_its_log_and_with_its_holdout_asked_for_by_name(old):
    for name in ("metrics.json", "train.log"):
        (old / "run" / name).unlink()
    run = frcnn.train(old / "run", f"data.root={old / 'data'}", "data.val=holdout", resume=True)
    assert json.loads((run / "metrics.json").read_text())["images"] == 3


@pytest.mark.parametrize("old", ["format1"], indirect=True)
def test_a_pretrained_run_resumes_with_the_stages_that_format_1_froze(old):
    config = old / "run/config.yaml"
    config.write_text(config.read_text().replace("pretrained: false", "pretrained: true"))
    assert frcnn.train(old / "run", f"data.root={old / 'data'}", resume=True) == old / "run"
