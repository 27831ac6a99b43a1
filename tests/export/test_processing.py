"""The graph's pre- and post-processing, without a real network."""

import numpy as np
import onnx
import pytest
from onnx.utils import Extractor

from frcnn.data.loader.transforms import inference_samples, sample_pixels
from frcnn.export.graph import remove_annotations
from frcnn.export.processing import InputForm, OutputField, add_pre_and_postprocessing, processing_text
from frcnn.inference.runtimes import RUNTIMES, start_session
from tests.helpers import record, settings


def resizing(config):
    graph = onnx.parser.parse_graph(
        processing_text(config, InputForm(), [OutputField("boxes", "float", (4,))])
    )
    graph.value_info.append(onnx.helper.make_tensor_value_info("resized", onnx.TensorProto.FLOAT, [None] * 4))
    graph.value_info.append(onnx.helper.make_tensor_value_info("sizes", onnx.TensorProto.INT64, [None] * 2))
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    return Extractor(model).extract_model(["image"], ["resized", "sizes"]).SerializeToString()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "overrides", ["input.short_side=48", "input.short_side=35", "input.tile=400 input.tile_zoom=0.35"]
)
def test_any_size_is_resized_as_in_pytorch(overrides, runtime):
    config, rng = settings(*overrides.split()), np.random.default_rng(0)
    session = start_session(resizing(config), runtime)
    ties = [(96, 96 + extra) for extra in range(1, 60, 2)] + [(70, 70 + extra) for extra in range(40)]
    for size in [(1, 1), (1, 300), (48, 64), *ties, *rng.integers(1, 400, (40, 2)).tolist()]:
        pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        (sample,) = inference_samples([record([], size=size)], config.input)
        resized, ((height, width),) = session(pixels)
        assert (height, width) == sample.size and not any(side % 32 for side in resized.shape[1:3])
        np.testing.assert_allclose(resized[0, :height, :width], sample_pixels(sample, pixels), atol=0.02)


NETWORK = """<ir_version: 10, opset_import: ["" : 18]> network (float blocks) => (
    float[1, 2, 4] network_boxes, int64[1, 2] network_labels, bool[1, 2] network_valid,
    float[1, 2, 1, 2] network_masks, float[1, 2] network_scores
) <
    float[1, 2, 4] network_boxes = {1, 2, 3, 4, 5, 6, 7, 8}, int64[1, 2] network_labels = {2, 1},
    bool[1, 2] network_valid = {1, 0}, float[1, 2, 1, 2] stored = {1, 2, 3, 4},
    float[1, 2] network_scores = {0.5, 0.25}
> { network_masks = Identity(stored) }"""


@pytest.mark.parametrize("batched", [False, True])
def test_a_new_field_of_the_detections_becomes_an_output(batched):
    model = onnx.parser.parse_model(NETWORK)
    add_pre_and_postprocessing(model.graph, settings("input.short_side=32"), InputForm(batched))
    image = np.zeros((64, 64, 3), np.uint8)
    outputs = start_session(model.SerializeToString(), "onnxruntime")(image[None] if batched else image)
    found = [(each.name, value.tolist()) for each, value in zip(model.graph.output, outputs, strict=True)]
    rows = {"boxes": [2, 4, 6, 8], "scores": 0.5, "labels": 2, "masks": [[1, 2]]}
    padding = {"boxes": [0, 0, 0, 0], "scores": 0, "labels": -1, "masks": [[0, 0]]}
    if batched:
        assert found == [*((name, [[rows[name], padding[name]]]) for name in rows), ("counts", [1])]
    else:
        assert found == [(name, [row]) for name, row in rows.items()]


def test_annotations_are_removed_at_every_depth():
    model = onnx.parser.parse_model(NETWORK)
    branch = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["a"], ["b"])], "branch", [], [])
    model.graph.node.append(onnx.helper.make_node("If", ["c"], ["d"], then_branch=branch))
    plain, inner = model.SerializeToString(), model.graph.node[-1].attribute[0].g
    for part in (model, model.graph, model.graph.initializer[0], model.graph.output[0], inner, inner.node[0]):
        part.doc_string = "/home/someone/model.py"
        part.metadata_props.add(key="stack_trace", value="/home/someone/model.py")
    remove_annotations(model)
    assert model.SerializeToString() == plain
