"""The whole detector as one ONNX graph: from RGB images to detections in their pixels."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from frcnn.config import Config
from frcnn.data.loader.transforms import input_size
from frcnn.export.frame import INPUTS, OUTPUTS, Form, put_in_frame
from frcnn.export.operators import OPSET, translations
from frcnn.models.detector import Detector
from frcnn.utils.errors import UserError


def to_onnx(model: Detector, config: Config, form: Form) -> onnx.ModelProto:
    graph = _traced(model, config, form)
    put_in_frame(graph.graph, config, form)
    if form.size:  # the sizes and the resizing's weights become constants
        graph = _folded(graph)
    onnx.checker.check_model(graph)
    return graph


@contextmanager
def scoring_above(model: Detector, threshold: float | Tensor) -> Iterator[None]:
    usual = model.detection_layer
    model.detection_layer = replace(usual, score_threshold=threshold)
    try:
        yield
    finally:
        model.detection_layer = usual


class _Network(nn.Module):
    """`detect`, with the score threshold as an input so that it can be changed later.

    The images come in `[B, rows, pad_multiple, columns, pad_multiple, 3]`. That tells the tracer that their
    sides divide evenly, which spares it most of its algebra.
    """

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = deepcopy(model)

    def forward(self, blocks: Tensor, sizes: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        with scoring_above(self.model, threshold):
            found = self.model.detect(blocks.flatten(3, 4).flatten(1, 2), sizes)
        return found.boxes, found.scores, found.labels, found.valid


def _traced(model: Detector, config: Config, form: Form) -> onnx.ModelProto:
    size = input_size(*form.size, config.input) if form.size else (440, 700)
    count, block = 2 if form.batched else 1, config.input.pad_multiple
    rows, columns = (max(-(-side // block), 1 if form.size else 2) for side in size)
    example = (
        torch.zeros(count, rows, block, columns, block, 3),
        torch.tensor([size] * count),
        torch.tensor(0.5),
    )
    any_count = {0: torch.export.Dim.DYNAMIC} if form.batched else {}
    any_size = {} if form.size else {1: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    try:
        with _quiet():
            program = torch.onnx.export(
                _Network(model).eval(),
                example,
                input_names=INPUTS,
                output_names=OUTPUTS,
                dynamic_shapes=(any_count | any_size or None, any_count or None, None),
                custom_translation_table=translations(),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # which would double the time, for fusions that each runtime makes itself
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0][:200]
        way_out = "Train" if form.size else "Export for one size, as with --size 640x480, or train"
        raise UserError(
            f"PyTorch cannot export {config.model.backbone} ({reason}). "
            f"{way_out} with a convolutional backbone, such as a ResNet."
        ) from error
    assert program is not None
    return _folded(program.model_proto)


def _folded(graph: onnx.ModelProto) -> onnx.ModelProto:
    """With all that follows from constants computed, but for weights that are stored in lower precision."""
    model = ir.serde.deserialize_model(graph)
    with _quiet():
        optimizer.inline(model)
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=1 << 30,
            output_size_limit=1 << 16,
            should_fold=lambda node: False if node.op_type == "DequantizeLinear" else None,
        )
        optimizer.remove_unused_nodes(model)
    return ir.serde.serialize_model(model)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
