import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.errors import UserError
from frcnn.export.check import check_export
from frcnn.progress import silent
from frcnn.training.loop import train
from tests.helpers import ROOT, paint, scenes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    weights = shutil.copy(trained.weights, tmp_path_factory.mktemp("export"))
    earlier = onnx.helper.make_model(onnx.GraphProto())  # with no ledger, as the first release left it
    onnx.helper.set_model_props(earlier, {"classes": "[]", "category_ids": "[]"})
    onnx.save(earlier, weights.replace(".safetensors", ".onnx"))
    return frcnn.export(weights, "detection.score_threshold=0.3")


def test_an_earlier_export_is_kept_under_another_name(exported):
    assert exported.name == "model.onnx"
    assert not onnx.load(exported.with_stem("model-earlier")).graph.node


@pytest.mark.parametrize("size", [(96, 64), (61, 47), (333, 250), (500, 130), (70, 101)])
def test_onnx_runtime_gives_pytorchs_detections(exported, trained, size):
    pixels = np.array(paint(*scenes(2)["im1"]).resize(size))
    pixels += np.random.default_rng(0).integers(4, size=pixels.shape, dtype=np.uint8) * (pixels < 250)
    expected = frcnn.load(trained.path, "detection.score_threshold=0.3")(pixels)
    boxes, scores, labels = onnxruntime.InferenceSession(exported).run(None, {"image": pixels})
    assert labels.tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("size", [(64, 96), (2, 700)])
def test_an_empty_image_gives_empty_arrays(exported, size):
    outputs = onnxruntime.InferenceSession(exported).run(None, {"image": np.full((*size, 3), 20, np.uint8)})
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def test_the_file_names_its_classes_and_no_paths(exported):
    model = onnx.load(exported)
    assert json.loads(next(p.value for p in model.metadata_props if p.key == "classes")) == [
        "blue",
        "green",
        "red",
    ]
    assert str(ROOT).encode() not in model.SerializeToString()


def test_the_check_catches_a_wrong_graph(exported, trained):
    model = onnx.load(exported)
    next(each for each in model.graph.initializer if each.name == "frame.short_side").double_data[0] += 4
    with pytest.raises(UserError, match="Nothing was written"):
        check_export(model, frcnn.load(trained.path).engine, silent)


def test_a_one_stage_detector_with_torchvisions_resizing_exports_too(trained, tmp_path, capsys):
    variant = ["model.detector=retinanet", "retinanet.depth=1", "input.resize=torchvision", "train.steps=20"]
    run = train(load_config(trained.config, variant), tmp_path / "run")
    assert main(["export", str(run.path), "--out", str(tmp_path / "new/one.onnx")]) == 0
    assert "matches PyTorch" in capsys.readouterr().out and (tmp_path / "new/one.onnx").exists()


def test_the_weights_are_not_taken_for_the_output(trained, capsys):
    assert main(["export", str(trained.path), "--out", str(trained.weights)]) == 1
    assert "model.onnx" in capsys.readouterr().err
