"""frcnn's custom operators, written with ONNX operators that ONNX Runtime, OpenVINO and TensorRT share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnxscript import ir

import frcnn.export.cpu_layers
import frcnn.export.precision  # noqa: F401, because importing these modules registers their operators
from frcnn.export import loops
from frcnn.export.onnx_script import op
from frcnn.ops.nms import ALL
from frcnn.ops.winograd import INPUT, KERNEL, OUTPUT

LOWEST = -1e30  # a finite value below every score
GATHERED_VALUES = 1 << 17  # RoIAlign gathers about this many values at once, which fit in a CPU's cache


def translations(for_cpu: bool) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return the ONNX translation of each custom operator, for `torch.onnx.export`.

    With `for_cpu`, the work follows the number of RoIs in the image, and runs in loops over small blocks.
    Otherwise the number of RoIs is fixed, as a GPU prefers.
    """
    own, aten = torch.ops.frcnn, torch.ops.aten
    return {
        own.nms.default: _nms,
        own.greedy_survivors.default: _greedy_survivors,
        own.columns_in_use.default: _columns_in_use if for_cpu else _all_columns,
        own.weighted_sum.default: _weighted_sum_in_loop if for_cpu else _weighted_sum_in_parts,
        own.winograd_conv.default: _winograd_conv,
        own.round_to_uint8.default: _round_to_uint8,
        own.from_int8.default: _from_int8,
        aten.atan2.default: _atan2,
        aten.gelu.default: _gelu,
    }


def _nms(boxes: Any, scores: Any, groups: Any, valid: Any, iou_threshold: float, needed: int = ALL) -> Any:
    """Return the mask of the boxes that NMS keeps.

    Each group of boxes is shifted to its own cell of a square grid, so that one NMS call handles all groups.
    """
    zero, one = _float(0), _float(1)
    boxes = op.Where(op.Unsqueeze(valid, _ints(2)), boxes, zero)
    groups = op.Unsqueeze(op.Cast(groups, to=TensorProto.FLOAT), _ints(2))
    side = op.Ceil(op.Sqrt(op.Add(op.ReduceMax(groups), one)))
    row = op.Floor(op.Div(op.Add(groups, _float(0.5)), side))
    column = op.Sub(groups, op.Mul(row, side))
    cell = op.Ceil(op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), one))
    kept = op.NonMaxSuppression(
        op.Add(boxes, op.Mul(op.Concat(column, row, column, row, axis=2), cell)),
        op.Unsqueeze(op.Where(valid, scores, _float(2 * LOWEST)), _ints(1)),
        _ints(needed),
        op.Constant(value_floats=[iou_threshold]),
        op.Constant(value_floats=[LOWEST]),
    )
    places = op.Gather(kept, _ints(0, 2), axis=1)  # the indices of the image and of the box
    marks = op.Cast(valid, to=TensorProto.FLOAT)
    return op.Greater(op.ScatterND(op.Mul(marks, zero), places, op.GatherND(marks, places)), zero)


def _greedy_survivors(yields_to: Any, valid: Any) -> Any:
    marks = (op.Cast(each, to=TensorProto.FLOAT) for each in (yields_to, valid))
    return op.Greater(loops.greedy_survivors(*marks), _float(0))


def _columns_in_use(valid: Any) -> Any:
    is_used = op.ReduceMax(op.Cast(valid, to=TensorProto.FLOAT), _ints(0))
    return op.Cast(op.Max(op.ReduceSum(is_used, keepdims=0), _float(1)), to=TensorProto.INT64)


def _all_columns(valid: Any) -> Any:
    return op.Squeeze(op.Shape(valid, start=1))


def _weighted_sum_in_loop(values: Any, index: Any, weights: Any) -> Any:
    taps, channels = index.shape[-1], values.shape[1]
    rows = (op.Reshape(each, _ints(-1, taps)) for each in (index, weights))
    sums = loops.weighted_sums(values, *rows, _ints(max(1, GATHERED_VALUES // (taps * channels))))
    return op.Reshape(sums, op.Concat(op.Shape(index, end=-1), _ints(channels), axis=0))


def _weighted_sum_in_parts(values: Any, index: Any, weights: Any) -> Any:
    """Return RoIAlign's weighted sums of table rows, with one gather for each row of bins."""
    weights, parts = op.Unsqueeze(weights, _ints(-2)), []
    for row in range(index.shape[2]):
        at, by = (op.Gather(each, _ints(row), axis=2) for each in (index, weights))
        parts.append(op.MatMul(by, op.Gather(values, at)))
    return op.Squeeze(op.Concat(*parts, axis=2), _ints(-2))


def _winograd_conv(x: Any, weight: Any, bias: Any) -> Any:
    """Return the convolution of `x` `[B, H, W, C]`. The runtime transforms the kernel once, on loading."""
    to_input, to_kernel, to_output = (
        op.Constant(value=ir.tensor(np.kron(each, each).astype(np.float32)))
        for each in (INPUT, KERNEL, OUTPUT)
    )
    outputs, channels = weight.shape[:2]
    by_tap = op.Reshape(op.Transpose(weight, perm=[2, 3, 1, 0]), _ints(9, -1))
    kernels = op.Reshape(op.MatMul(to_kernel, by_tap), _ints(36, channels, outputs))
    return loops.winograd_conv(x, to_input, kernels, to_output, bias, _ints(-1, channels), _ints(-1, outputs))


def _atan2(y: Any, x: Any) -> Any:
    """Return the angle of the vector `x, y`. The usual translation needs IsNaN, which OpenVINO gets wrong."""
    zero = _float(0)
    angle = op.Atan(op.Div(y, op.Where(op.Equal(x, zero), _float(1e-30), x)))
    half_turn = op.Where(op.Less(y, zero), _float(-math.pi), _float(math.pi))
    return op.Where(op.Less(x, zero), op.Add(angle, half_turn), angle)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Return GELU with its operations in the order that ONNX Runtime fuses into one."""
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, _float(3)), _float(0.044715)))
        signed = op.Tanh(op.Mul(cubic, _float(math.sqrt(2 / math.pi))))
    else:
        signed = op.Erf(op.Div(x, _float(math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(signed, _float(1))), _float(0.5))


def _round_to_uint8(x: Any, scale: Any, zero_point: Any) -> Any:
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def _from_int8(weight: Any, scales: Any, zero_points: Any, axis: int) -> Any:
    return op.DequantizeLinear(weight, scales, zero_points, axis=axis)


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _float(value: float) -> Any:
    return op.Constant(value_float=float(value))
