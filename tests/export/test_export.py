import json
import logging
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import frcnn
from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.export.check import check_export
from frcnn.export.measuring import Measured, int8_verdict
from frcnn.export.processing import InputForm
from frcnn.inference.exported import with_graph_settings
from frcnn.inference.runtimes import RUNTIMES, start_session
from frcnn.models.build import build_detector
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from frcnn.weights.exported import note_source
from frcnn.weights.file import read_info, save_weights
from tests.helpers import RECIPE, ROOT, paint, scenes, write_voc
from tests.inference.test_tiles import mosaic

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SURE = "detection.score_threshold=0.3"
# Supported in the operator table of onnx-tensorrt for TensorRT 10.15. It lacks Compress and Unique.
TENSORRT_TABLE = """Abs Add And ArgMax AveragePool BatchNormalization Cast CastLike Ceil Clip Concat
    Constant ConstantOfShape Conv DequantizeLinear Div Equal Erf Exp Expand Flatten Floor Gather
    GatherElements GatherND Gemm Greater GreaterOrEqual Identity LayerNormalization Less LessOrEqual Loop
    MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow QuantizeLinear Range
    Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Round ScatterND Shape Sigmoid
    Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where"""
IN_TENSORRT = set(TENSORRT_TABLE.split())


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    weights = shutil.copy(trained.weights, folder := tmp_path_factory.mktemp("export"))
    shutil.copy(trained.history, folder)
    earlier = onnx.helper.make_model(onnx.GraphProto())  # with no ledger, as the first release left it
    onnx.helper.set_model_props(earlier, {"classes": "[]", "category_ids": "[]"})
    onnx.save(earlier, weights.replace(".safetensors", ".onnx"))
    return frcnn.export(weights, SURE)


@pytest.fixture(scope="module")
def sessions(exported):
    return {runtime: start_session(exported.read_bytes(), runtime) for runtime in RUNTIMES}


@pytest.fixture(scope="module")
def batched(trained, tmp_path_factory):
    """Of an untrained model with the default recipe's parts, which detects much."""
    folder, info = tmp_path_factory.mktemp("batched"), read_info(trained.weights)
    parts = ["model.backbone=test_convnext2", "model.fpn_channels=64", "proposal.min_objectness=0.01"]
    limits = ["roi_head.cascade_min_score=0.05", "detection.vote_iou=0.7", "detection.max_detections=30"]
    config = load_config(trained.config, [*RECIPE, *parts, *limits])
    torch.manual_seed(0)
    save_weights(folder / "model.safetensors", build_detector(config, 3), info._replace(config=config))
    return frcnn.export(folder, batched=True)


def photo(size, scene="im1"):
    pixels = np.array(paint(*scenes(3)[scene]).resize(size))
    return pixels + np.random.default_rng(0).integers(4, size=pixels.shape, dtype=np.uint8) * (pixels < 250)


def assert_same(got, expected):
    boxes, scores, labels, *_ = got
    assert labels.tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)


def operators(file):
    nodes = onnx.load(file).graph.node
    assert not any(each.name == "antialias" and each.i for node in nodes for each in node.attribute)
    return {node.op_type for node in nodes}


def test_an_earlier_export_is_kept_under_another_name(exported):
    assert exported.name == "model.onnx"
    assert not onnx.load(exported.with_stem("model-earlier")).graph.node
    with pytest.raises(UserError, match="does not hold its settings"):
        frcnn.load(exported.with_stem("model-earlier"))


@pytest.mark.parametrize("size", [(96, 64), (61, 47), (333, 250), (500, 130), (70, 101), (1024, 768)])
def test_each_runtime_gives_pytorchs_detections(sessions, trained, size):
    expected = frcnn.load(trained.path, SURE)(photo(size))
    for session in sessions.values():
        assert_same(session(photo(size)), expected)


@pytest.mark.parametrize("size", [(64, 96), (2, 700)])
def test_an_empty_image_gives_empty_arrays(sessions, size):
    for session in sessions.values():
        assert [output.shape for output in session(np.full((*size, 3), 20, np.uint8))] == [(0, 4), (0,), (0,)]


def test_the_documented_names_and_tensorrts_operators(exported, batched):
    for file, names in (
        (exported, "image boxes scores labels"),
        (batched, "images boxes scores labels counts"),
    ):
        session = onnxruntime.InferenceSession(file)
        assert [each.name for each in (*session.get_inputs(), *session.get_outputs())] == names.split()
        assert operators(file) <= IN_TENSORRT


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_batch_gives_each_images_own_detections(batched, runtime):
    assert batched.name == "model-batched.onnx"
    tenth = frcnn.load(batched.parent)(photo((120, 77), "im0")).scores[9:11].mean()
    for count, threshold in ((1, 0.05), (3, 0.05), (2, tenth)):  # the limit binds, and then the threshold
        model = frcnn.load(batched.parent, f"detection.score_threshold={threshold}")
        graph = with_graph_settings(onnx.load(batched), model.config)
        session = start_session(graph.SerializeToString(), runtime)
        images = np.stack([photo((120, 77), f"im{i}") for i in range(count)])
        for pixels, boxes, scores, labels, found in zip(images, *session(images), strict=True):
            expected = model(pixels)
            assert found == len(expected.scores) and (found == 30) == (threshold == 0.05)
            np.testing.assert_allclose(scores[:found], expected.scores, atol=1e-4)
            errors = abs(boxes[:found, None] - expected.boxes).max(-1) + (
                labels[:found, None] != expected.labels
            )
            assert errors.min(0, initial=1).max(initial=0) < 0.01  # near-equal scores may change places
            assert not boxes[found:].any() and not scores[found:].any() and (labels[found:] == -1).all()


def test_the_file_names_its_classes_and_no_path_or_image(exported, tmp_path):
    model, content = onnx.load(exported), exported.read_bytes()
    classes = next(each.value for each in model.metadata_props if each.key == "classes")
    assert json.loads(classes) == ["blue", "green", "red"]
    assert str(ROOT).encode() not in content and str(tmp_path.parent).encode() not in content
    assert not any(word in content for word in (b"VOC2007", b".png", b".py", b"stack_trace"))
    hidden = {path.name: path.read_bytes() for path in exported.parent.glob(".*")}
    assert hidden.keys() == {".frcnn-outputs", ".frcnn-outputs.lock"}
    assert not any(tmp_path.parent.name.encode() in each for each in hidden.values())


def test_old_weights_can_be_copied_without_their_private_data(tmp_path):
    old = ROOT / "tests/fixtures/format2/run/model.safetensors"
    clean = tmp_path / "clean.safetensors"
    assert main(["export", str(old), "--out", str(clean)]) == 0
    private = (b"history", b"held_out", str(read_info(old).config.data.root).encode())
    assert all(word in old.read_bytes() and word not in clean.read_bytes() for word in private)
    np.testing.assert_equal(*(tuple(frcnn.load(each)(photo((96, 64)))) for each in (old, clean)))


def test_the_check_catches_a_wrong_graph(exported, trained):
    model = onnx.load(exported)
    next(each for each in model.graph.initializer if each.name == "frame.half").float_data[0] = 0
    with pytest.raises(UserError, match="Nothing was written"):
        check_export(model, frcnn.load(trained.path).engine, InputForm(), [], True, silent)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_eval_scores_the_file_as_it_scores_the_run(exported, trained, runtime, tmp_path):
    expected = frcnn.evaluate(trained.path, SURE, out=tmp_path / "run")
    got = frcnn.evaluate(exported, f"runtime={runtime}")
    assert (got["ap"], got["images"]) == (pytest.approx(expected["ap"], abs=1e-6), expected["images"])


def test_a_file_knows_its_training_images_only_beside_its_run(exported, devkit, tmp_path):
    alone = shutil.copy(exported, tmp_path)
    with pytest.raises(UserError, match=r"Set data\.root"):
        frcnn.evaluate(alone)
    assert frcnn.evaluate(alone, f"data.root={devkit}")["trained_on"] is None
    write_voc(tmp_path / "mixed", tmp_path / "mixed", scenes(3) | scenes(2, seed=7, prefix="new"))
    mixed = frcnn.evaluate(exported, f"data.root={tmp_path / 'mixed'}")
    assert (mixed["images"], mixed["left_out"]) == (2, 3)


def test_load_and_predict_take_the_file_with_tiles(exported, trained, tmp_path):
    pixels = np.array(paint(*mosaic(5)))
    pixels += np.random.default_rng(0).integers(4, size=pixels.shape, dtype=np.uint8) * (pixels < 250)
    tiling = ["input.tile=58", "input.tile_zoom=1.1", "detection.score_threshold=0.5"]
    expected = frcnn.load(trained.path, *tiling)(pixels)
    assert len(expected.scores) > 20
    assert_same(frcnn.load(exported, *tiling)(pixels), expected)

    frcnn.load(exported)(pixels).plot(1).save(tmp_path / "big.png")
    assert (
        main(["predict", str(exported), str(tmp_path / "big.png"), *tiling, "--out", str(tmp_path / "o")])
        == 0
    )
    rows = json.loads((tmp_path / "o/detections.json").read_text())
    assert [row["category_name"] for row in rows] == expected.names


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval FILE detection.nms_iou=0.3", "has detection.nms_iou built in"),
        ("eval FILE device=cuda", "only on the CPU"),
        ("eval FILE precision=auto", "frcnn export --precision"),
        ("eval RUN runtime=openvino", "only to an exported file"),
        ("explain FILE", "is an exported model"),
        ("export FILE", "is an exported model"),
        ("export RUN --size 64by48", "such as 640x480"),
        ("export RUN precision=bf16", "one of fp32, fp16, int8"),
        ("export RUN input.tile=64 --size 640x480", "--size 64x64"),
        ("export RUN data.root=nowhere --precision int8", "calibrated and scored on the run's images"),
        ("export RUN --out WEIGHTS", "the file that would be copied"),
        ("export RUN --out CONFIG", "model.onnx"),
        ("export RUN --batched --out clean.safetensors", "takes no other options"),
    ],
)
def test_what_cannot_be_done_is_named(words, message, exported, trained, capsys):
    paths = {"FILE": exported, "RUN": trained.path, "WEIGHTS": trained.weights, "CONFIG": trained.config}
    assert main([str(paths.get(word, word)) for word in words.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_damaged_file_is_named(exported, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"cut\.onnx is damaged"):
        frcnn.load(tmp_path / "cut.onnx")


@pytest.mark.parametrize(("precision", "kind"), [("fp16", "FLOAT16"), ("int8", "INT8")])
def test_lower_precision_at_one_size_keeps_the_ap_and_shows_it(precision, kind, trained, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "frcnn"):
        file = frcnn.export(trained.path, size="96x64", precision=precision, out=tmp_path / "small.onnx")
    rows = [line.split() for line in caplog.text.splitlines() if line.endswith("×")]
    usual, *lowered = (float(row[-4]) for row in rows)
    assert usual > 0.3 and lowered == pytest.approx([usual] * (4 if precision == "int8" else 2), abs=0.1)
    assert caplog.text.count("on this CPU, int8 is") == (2 if precision == "int8" else 0)

    graph = onnx.load(file).graph
    largest = max(graph.initializer, key=lambda each: np.prod(each.dims) * ("replacement" in each.name))
    assert onnx.TensorProto.DataType.Name(largest.data_type) == kind
    assert operators(file) <= IN_TENSORRT - {"Range", "NonZero", "Round", "Loop"}
    assert [each.dim_value for each in graph.input[0].type.tensor_type.shape.dim] == [1, 64, 96, 3]
    with pytest.raises(UserError, match=r"test0\.png: .* only images of 96×64, but this one is 64×80"):
        frcnn.evaluate(file)  # which has found its run's data

    if precision == "int8":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
        onnxruntime.InferenceSession(file, options)
        nodes = onnx.load(tmp_path / "as_run.onnx").graph.node
        assert any(node.op_type == "MatMulIntegerToFloat" for node in nodes)
        widened = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        assert not [node.name for node in nodes if node.op_type == "Gemm" and node.input[1] in widened]


def test_int8_is_called_faster_only_if_it_is():
    fp32 = Measured(0.5, 0.8, seconds=0.2)
    assert "2.00 times as fast" in int8_verdict("OpenVINO", fp32, fp32._replace(seconds=0.1))
    for seconds in (0.199, 0.3):
        assert "not faster than fp32" in int8_verdict("OpenVINO", fp32, fp32._replace(seconds=seconds))


def test_a_one_stage_detector_with_torchvisions_resizing_exports_too(trained, tmp_path, capsys):
    variant = ["model.detector=retinanet", "retinanet.depth=1", "input.resize=torchvision", "train.steps=20"]
    run = train(load_config(trained.config, variant), tmp_path / "run")
    assert main(["export", str(run.path), "--out", str(tmp_path / "new/one.onnx")]) == 0
    assert capsys.readouterr().out.count("matches PyTorch on 3 of the run's images") == 2


def test_a_runtime_that_runs_out_of_memory_names_the_image(exported):
    def fail(_):
        raise Exception("Failed to allocate memory for requested buffer")

    detector = frcnn.load(exported)
    detector.model.session = fail
    with pytest.raises(UserError, match="not enough memory for this image"):
        detector(photo((96, 64)))


def test_the_data_that_it_was_exported_with_is_remembered(exported, trained, devkit, tmp_path):
    file, moved = Path(shutil.copy(exported, tmp_path)), shutil.copytree(devkit, tmp_path / "moved")
    note_source(file, trained.weights, load_config(trained.config, [f"data.root={moved}"]).data)
    assert frcnn.load(file).config.data.root == moved
    assert not list(tmp_path.glob(".*"))
    assert frcnn.load(shutil.copy(file, tmp_path / "sent.onnx")).config.data.root is None
