"""frcnn's custom operators, written with ONNX operators that ONNX Runtime, OpenVINO and TensorRT share."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

import frcnn.export.precision  # noqa: F401, because importing it registers two of the operators
from frcnn.ops.nms import ALL

op: Any = opset18
OPSET = 18
LOWEST = -1e30  # a finite value below every score


def translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return the ONNX translation of each custom operator, for `torch.onnx.export`."""
    own = torch.ops.frcnn
    return {
        own.nms.default: _nms,
        own.round_to_uint8.default: _round_to_uint8,
        own.from_int8.default: _from_int8,
    }


def _nms(boxes: Any, scores: Any, groups: Any, valid: Any, iou_threshold: float, needed: int = ALL) -> Any:
    """Return the mask of the boxes that NMS keeps.

    Each group of boxes is shifted to its own cell of a square grid, so that one NMS call handles all groups.
    """
    zero, one = op.Constant(value_float=0.0), op.Constant(value_float=1.0)
    boxes = op.Where(op.Unsqueeze(valid, _ints(2)), boxes, zero)
    groups = op.Unsqueeze(op.Cast(groups, to=TensorProto.FLOAT), _ints(2))
    side = op.Ceil(op.Sqrt(op.Add(op.ReduceMax(groups), one)))
    row = op.Floor(op.Div(op.Add(groups, op.Constant(value_float=0.5)), side))
    column = op.Sub(groups, op.Mul(row, side))
    cell = op.Ceil(op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), one))
    kept = op.NonMaxSuppression(
        op.Add(boxes, op.Mul(op.Concat(column, row, column, row, axis=2), cell)),
        op.Unsqueeze(op.Where(valid, scores, op.Constant(value_float=2 * LOWEST)), _ints(1)),
        _ints(needed),
        op.Constant(value_floats=[iou_threshold]),
        op.Constant(value_floats=[LOWEST]),
    )
    places = op.Gather(kept, _ints(0, 2), axis=1)  # the indices of the image and of the box
    marks = op.Cast(valid, to=TensorProto.FLOAT)
    return op.Greater(op.ScatterND(op.Mul(marks, zero), places, op.GatherND(marks, places)), zero)


def _round_to_uint8(x: Any, scale: Any, zero_point: Any) -> Any:
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def _from_int8(weight: Any, scales: Any, zero_points: Any, axis: int) -> Any:
    return op.DequantizeLinear(weight, scales, zero_points, axis=axis)


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))
