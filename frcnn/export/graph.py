"""The whole detector as one ONNX graph: from an RGB image of any size to detections in its pixels."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import opset18
from torch import Tensor, nn

from frcnn.errors import UserError
from frcnn.export.check import check_export, scoring_above
from frcnn.export.frame import INPUTS, OUTPUTS, put_in_frame
from frcnn.inference.opening import Opened
from frcnn.models.detector import Detector
from frcnn.progress import Progress

OPSET = 18


def export_onnx(opened: Opened, progress: Progress) -> tuple[bytes, str]:
    """The file's content, and how well it agrees with PyTorch. Raises if it does not."""
    graph = _traced(opened.engine.model, opened.engine.config.model.backbone)
    put_in_frame(graph.graph, opened.engine.config)
    about = {"classes": opened.info.classes, "category_ids": opened.info.category_ids}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in about.items()})
    onnx.checker.check_model(graph)
    return graph.SerializeToString(), check_export(graph, opened.engine, progress)


def is_export(file: Path) -> bool:
    """Whether frcnn made this model, by the metadata at its end."""
    return not file.is_symlink() and b"\n\x0ccategory_ids\x12" in file.read_bytes()[-1 << 20 :]


class _Network(nn.Module):
    """`detect`, with the score threshold as an input so that the check can lower it."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = deepcopy(model)

    def forward(self, images: Tensor, sizes: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        with scoring_above(self.model, threshold):
            detections = self.model.detect(images, sizes)
        return tuple(column[0] for column in detections)


def _traced(model: Detector, backbone: str) -> onnx.ModelProto:
    example = torch.zeros(1, 448, 704, 3), torch.tensor([[440, 700]]), torch.tensor(0.5)
    any_size = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    try:
        with _quiet():
            program = torch.onnx.export(
                _Network(model).eval(),
                example,
                input_names=INPUTS,
                output_names=OUTPUTS,
                dynamic_shapes=(any_size, None, None),
                custom_translation_table={torch.ops.frcnn.nms.default: _nms},
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise UserError(
            f"PyTorch cannot export {backbone} for images of any size ({reason}). "
            "Train with a convolutional backbone, such as a ResNet."
        ) from error
    assert program is not None
    return program.model_proto


def _nms(boxes: Any, scores: Any, groups: Any, valid: Any, iou_threshold: float) -> Any:
    """`frcnn::nms` for one image. ONNX wants a row of scores for each group; the others' there are -inf."""

    op: Any = opset18

    def ints(*values: int) -> Any:
        return op.Constant(value_ints=list(values))

    index = op.Squeeze(op.NonZero(op.Squeeze(valid, ints(0))), ints(0))
    boxes, scores, groups = (op.Gather(column, index, axis=1) for column in (boxes, scores, groups))
    present, *_ = op.Unique(groups)
    nothing = op.Constant(value_floats=[-float("inf")])
    by_group = op.Where(op.Equal(op.Unsqueeze(present, ints(1)), groups), scores, nothing)
    kept = op.NonMaxSuppression(
        boxes,
        op.Unsqueeze(by_group, ints(0)),
        op.Shape(index),
        op.Constant(value_floats=[iou_threshold]),
        nothing,
    )
    winners = op.Unsqueeze(op.Gather(index, op.Gather(kept, op.Constant(value_int=2), axis=1)), ints(0))
    return op.ScatterElements(
        op.Xor(valid, valid), winners, op.GatherElements(valid, winners, axis=1), axis=1
    )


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
