"""tests/fixtures/format1 was written by the first release, f6e6412. It must never be written again."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.cli.main import main
from frcnn.weights.file import read_info
from tests.helpers import ROOT


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "old")


def test_it_predicts_what_it_did(old):
    expected = json.loads((old / "prediction.json").read_text())
    boxes, scores, _, names = frcnn.load(old / "run")(old / "data/images/im1.png")
    np.testing.assert_allclose(boxes[:3], expected["boxes"], atol=1e-2)
    np.testing.assert_allclose(scores[:3], expected["scores"], atol=1e-4)
    assert names[:3] == expected["names"]


def test_it_scores_what_it_did_on_its_holdout(old, tmp_path):
    assert (
        main(["eval", str(old / "run"), f"data.root={old / 'data'}", "--json", str(tmp_path / "m.json")]) == 0
    )
    now, then = (json.loads(path.read_text()) for path in (tmp_path / "m.json", old / "run/metrics.json"))
    assert (now["images"], now["ap"]) == (then["images"], pytest.approx(then["ap"], abs=1e-3))


def test_it_resumes_to_the_weights_that_it_reached(old):
    run, weights = old / "run", old / "run/model.safetensors"
    expected = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    weights.unlink()  # its one checkpoint is from six steps before the end
    (run / "metrics.json").unlink()
    assert main(["train", str(run / "config.yaml"), f"data.root={old / 'data'}", "--resume"]) == 0
    torch.testing.assert_close(load_file(weights), expected, atol=1e-4, rtol=1e-3)


def test_it_resumes_twice_from_a_shipped_config_that_has_changed_since(old):
    """Its limits may come from validation labels, and its holdout from another rule. Both stay."""
    run = old / "run"
    before = (run / "holdout.json").read_text()
    for _ in range(2):
        (run / "metrics.json").unlink()
        frcnn.train("custom", f"data.root={old / 'data'}", out=run, resume=True)
        assert json.loads((run / "holdout.json").read_text()).keys() == json.loads(before).keys()
    assert json.loads((run / "run.json").read_text())["format_version"] == 2
    assert len(read_info(run / "model.safetensors").history.trained) == 12
