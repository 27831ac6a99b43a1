"""The graph's resizing, by itself, against PyTorch's."""

import numpy as np
import onnx
import pytest
from onnx.utils import Extractor

from frcnn.data.loader.transforms import inference_samples, sample_pixels
from frcnn.export.frame import Form, _frame_text
from frcnn.inference.runtimes import RUNTIMES, start_session
from tests.helpers import record, settings


def resizing(config):
    graph = onnx.parser.parse_graph(_frame_text(config, Form()))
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
