"""The path that users take: pretrained weights, with frozen BatchNorm folded into the convolutions."""

import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import frcnn
from frcnn.cli.main import main
from frcnn.config import dump_config
from frcnn.models.build import build_detector
from frcnn.models.folding import FoldedConv
from frcnn.training.loop import train
from frcnn.utils.errors import RunStopped
from frcnn.weights.file import read_info
from tests.helpers import RECIPE, paint, scenes, tiny_config, write
from tests.training.test_distributed import torchrun

STEPS = 5
STOP_IN_TWO_PROCESSES = """
import os, pathlib, sys
from frcnn.config import load_config
from frcnn.training.loop import train

class Stopper:
    def on_step(self, event):
        print("step", event.step, "on rank", os.environ["RANK"])
        if event.step == 3:
            event.stop()

    def on_end(self, event):
        print("scored", event.metrics["images"], "on rank", os.environ["RANK"])

train(load_config(sys.argv[1]), pathlib.Path(sys.argv[2]), callbacks=[Stopper()])
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A weights file whose norms are far from the identity."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.uniform_(0.3, 1.2)
            norm.bias.data.normal_(std=0.2)
            norm.running_mean.normal_(std=0.2)
            norm.running_var.uniform_(0.5, 2)
    path = tmp_path_factory.mktemp("published") / "test_resnet.safetensors"
    save_file(model.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def config(devkit, published):
    pretrained = ["model.pretrained=true", f"model.pretrained_file={published}"]
    recipe = [
        f"train.steps={STEPS}",
        "train.ema=0.9",
        "anchors.strides=[8]",
        "anchors.sizes=[24]",
        "eval.every=0",
    ]
    return tiny_config(f"data.root={devkit / 'VOC2007'}", *pretrained, *RECIPE, *recipe)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("pretrained"))


def body_of(tensors):
    return {
        key.partition("backbone.body.")[2]: value for key, value in tensors.items() if "backbone.body." in key
    }


def test_training_changes_the_convolutions_and_the_folded_norms_still_give_timms_features(run, published):
    before, tensors = load_file(published), load_file(run.weights)
    after = body_of(tensors)
    changed = {key for key in after if not after[key].equal(before[key])}
    assert changed and all(after[key].ndim == 4 for key in changed) and "conv1.weight" not in changed

    model = build_detector(read_info(run.weights).config, 3, load_pretrained=False).eval()
    model.load_state_dict(tensors)
    assert any(isinstance(module, FoldedConv) for module in model.modules())
    plain = timm.create_model("test_resnet", features_only=True).eval()
    plain.load_state_dict(after)
    images = torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(model.backbone.body(images)[-1], plain(images)[-1], atol=1e-4, rtol=1e-4)


def test_resuming_is_exact(config, run, tmp_path):
    terminate = SimpleNamespace(
        on_step=lambda event: event.step == 1 and os.kill(os.getpid(), signal.SIGTERM)
    )
    with pytest.raises(RunStopped, match="SIGTERM"):
        train(config, tmp_path, callbacks=[terminate])
    resumed = train(config, tmp_path, resume=True)
    assert "Resuming after step 2" in resumed.log.read_text()
    torch.testing.assert_close(load_file(resumed.weights), load_file(run.weights), atol=0, rtol=0)
    assert resumed.metrics.read_text() == run.metrics.read_text()


def test_two_processes_give_the_weights_of_one_and_stop_together(config, tmp_path):
    stopper = SimpleNamespace(on_step=lambda event: event.step == 3 and event.stop())
    one = train(config, tmp_path / "one", callbacks=[stopper])
    script = write(tmp_path / "script.py", STOP_IN_TWO_PROCESSES)
    shown = torchrun(
        write(tmp_path / "config.yaml", dump_config(config)), tmp_path / "two", script=script
    ).stdout

    calls = [line for line in shown.splitlines() if "on rank" in line]
    assert calls == [f"{call} on rank 0" for call in ("step 1", "step 2", "step 3", "scored 5")]
    assert json.loads((tmp_path / "two/metrics.json").read_text())["images"] == 5
    two = load_file(tmp_path / "two/model.safetensors")
    torch.testing.assert_close(two, load_file(one.weights), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_exported_model_gives_pytorchs_detections(run, tmp_path):
    assert main(["export", str(run.path), "--out", str(tmp_path / "model.onnx")]) == 0
    pixels = np.array(paint(*scenes(2)["im1"]))
    pixels += np.random.default_rng(0).integers(20, size=pixels.shape, dtype=np.uint8) * (pixels < 230)
    expected = frcnn.load(run.path)(pixels)
    boxes, scores, labels = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": pixels})
    assert labels[:3].tolist() == expected.labels[:3].tolist() != []
    np.testing.assert_allclose(scores[:3], expected.scores[:3], atol=1e-4)
    np.testing.assert_allclose(boxes[:3], expected.boxes[:3], atol=0.01)
