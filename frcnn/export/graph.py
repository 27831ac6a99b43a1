"""Building the ONNX graph of a whole detector, from RGB images to detections in their pixels."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from onnxscript import ir, optimizer
from torch import Tensor, nn

from frcnn.config import Config
from frcnn.data.loader.transforms import input_size
from frcnn.export.cpu_layers import use_cpu_layers
from frcnn.export.onnx_script import OPSET
from frcnn.export.operators import translations
from frcnn.export.processing import NETWORK_INPUTS, NETWORK_PREFIX, InputForm, add_pre_and_postprocessing
from frcnn.export.tiling import for_whole_images
from frcnn.inference.exported import COUNTS
from frcnn.models.detector import Detector
from frcnn.stages.detection import DetectionLayer
from frcnn.utils.errors import UserError, first_line

IO_NAMES = ("image", "images", COUNTS)  # the finished graph's input and outputs, besides the fields


def to_onnx(model: Detector, config: Config, form: InputForm, precision: str) -> onnx.ModelProto:
    """Return the detector as an ONNX model that holds nothing about the machine it was made on.

    Args:
        model: The detector, with its layers already in `precision`.
        config: The settings to build in. With `input.tile`, the graph merges the tiles if it can.
        form: The form of the graph's input. With a fixed size, the graph is written for a GPU.
        precision: "fp32", "fp16" or "int8". In fp16, the graph is written for a GPU.
    """
    for_cpu = not form.size and precision != "fp16"
    network = _Network(model, config.detection.max_detections).eval()
    if for_cpu and precision == "fp32":
        use_cpu_layers(network.model)
    example = _example(config, form)
    with torch.no_grad():
        fields = list(network(*example))
    # Masks and rotated boxes are merged by their pixels, which a graph cannot do.
    if config.input.tile and not form.is_padded and not {"box_masks", "corners"} & set(fields):
        form = form._replace(in_loop=True)

    graph = _folded(_traced(network, example, fields, config, form, for_cpu), reserved=[*IO_NAMES, *fields])
    add_pre_and_postprocessing(graph.graph, config, form)
    if form.size:  # the sizes and the weights for resizing can then be computed in advance
        graph = _folded(graph)
    if form.in_loop:
        graph = for_whole_images(graph, config)
    remove_annotations(graph)
    onnx.checker.check_model(graph)
    return graph


def remove_annotations(part: Any) -> None:
    """Remove the doc strings and the metadata from an ONNX model or a part of one, at every depth.

    PyTorch's exporter puts stack traces there, which hold paths of the exporting machine.
    """
    for field in part.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            value = getattr(part, field.name)
            is_list = not hasattr(value, "DESCRIPTOR")
            for child in value if is_list else [value] * part.HasField(field.name):
                remove_annotations(child)


@contextmanager
def scoring_above(model: Detector, threshold: float | Tensor) -> Iterator[None]:
    """Give the model another score threshold for the duration of the block."""
    usual = model.detection_layer
    if isinstance(usual, DetectionLayer):
        model.detection_layer = replace(usual, score_threshold=threshold)
    else:  # a user's own function gets only the candidates above the threshold
        model.detection_layer = lambda found, sizes: usual(
            found.replace(valid=found.valid & (found.scores > threshold)), sizes
        )
    try:
        yield
    finally:
        model.detection_layer = usual


class _Network(nn.Module):
    """The module that is traced. The score threshold is an input, so that it can be changed after export.

    The images have the shape `[B, rows, pad_multiple, columns, pad_multiple, 3]`. That shape tells the tracer
    that their sides are multiples of `pad_multiple`, which saves it most of its symbolic arithmetic.
    """

    def __init__(self, model: Detector, max_detections: int) -> None:
        super().__init__()
        self.model, self.max_detections = deepcopy(model), max_detections

    def forward(self, blocks: Tensor, sizes: Tensor, threshold: Tensor) -> dict[str, Tensor]:
        """Return the fields of the detections, padded to a length that does not depend on the image."""
        with scoring_above(self.model, threshold):
            found = self.model.detect(blocks.flatten(3, 4).flatten(1, 2), sizes)
        length = found.valid.shape[1]
        missing: Any = torch.sym_max(self.max_detections, length) - length
        return found.map(lambda each: F.pad(each, (0, 0) * (each.ndim - 2) + (0, missing))).tensors()


def _example(config: Config, form: InputForm) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs to trace a `_Network` with."""
    size = input_size(*form.size, config.input) if form.size else (440, 700)
    count, block = 2 if form.batched else 1, config.input.pad_multiple
    rows, columns = (max(-(-side // block), 1 if form.size else 2) for side in size)
    return torch.zeros(count, rows, block, columns, block, 3), torch.tensor([size] * count), torch.tensor(0.5)


def _traced(
    network: _Network,
    example: tuple[Tensor, ...],
    fields: Sequence[str],
    config: Config,
    form: InputForm,
    for_cpu: bool,
) -> onnx.ModelProto:
    """Return the network alone as ONNX, with one output for each of the `fields` of its detections."""
    any_count = {0: torch.export.Dim.DYNAMIC} if form.batched else {}
    any_size = {} if form.size else {1: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    try:
        with _quiet():
            program = torch.onnx.export(
                network,
                example,
                input_names=NETWORK_INPUTS,
                output_names=[NETWORK_PREFIX + name for name in fields],
                dynamic_shapes=(any_count | any_size or None, any_count or None, None),
                custom_translation_table=translations(for_cpu),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # it would double the time, and each runtime fuses operations itself
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        way_out = "Train" if form.size else "Export for one size, as with --size 640x480, or train"
        raise UserError(
            f"PyTorch cannot export {config.model.backbone} ({first_line(error.__cause__ or error)}). "
            f"{way_out} with a convolutional backbone, such as a ResNet."
        ) from error
    assert program is not None
    return program.model_proto


def _folded(graph: onnx.ModelProto, reserved: Collection[str] = ()) -> onnx.ModelProto:
    """Return the graph with its functions inlined and its constant expressions computed.

    Weights that are stored in int8 stay so. A function's variable is renamed if its name is `reserved`.
    """
    model = ir.serde.deserialize_model(graph)
    with _quiet():
        optimizer.inline(model)
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            if value.name in reserved:
                value.name = f"local_{value.name}"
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
    """Silence the logs and warnings that PyTorch's exporter gives about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
