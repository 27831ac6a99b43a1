"""Making a copy of a model whose convolutions and linear layers work in fp16 or int8.

Norms, activations and all arithmetic on boxes stay in fp32. The copy also runs in PyTorch.
"""

from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.models.detector import Detector
from frcnn.models.fast_conv import FastConv, FastLinear
from frcnn.models.folding import FoldedConv
from frcnn.structures.batch import Batch

ConvOrLinear = nn.Conv2d | nn.Linear
# A layer with fewer input channels, such as the first, is no faster in int8 and loses the most accuracy.
MIN_INPUTS = 32
# Weights get 7 bits. A CPU without VNNI adds two products in 16 bits, which 8-bit weights could overflow.
MAX_WEIGHT = 63


@torch.library.custom_op("frcnn::round_to_uint8", mutates_args=())
def round_to_uint8(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return ((x / scale).round_().add_(zero_point).clamp_(0, 255) - zero_point) * scale


@round_to_uint8.register_fake
def _(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return torch.empty_like(x)


@torch.library.custom_op("frcnn::from_int8", mutates_args=())
def from_int8(weight: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return ((weight.movedim(axis, -1) - zero_points) * scales).movedim(-1, axis).contiguous()


@from_int8.register_fake
def _(weight: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return scales.new_empty(weight.shape)


class Range(NamedTuple):
    """The lowest and the highest value that was seen in each channel."""

    low: Tensor
    high: Tensor


def in_fp16(model: Detector) -> Detector:
    """Return a copy of `model` whose convolutions and linear layers compute in fp16."""
    lowered = deepcopy(model)
    for layer in plain_layers(lowered).values():
        run_as(layer, HalfLayer(layer))
    return lowered


def in_int8(model: Detector, batches: Iterable[Batch], exact: Collection[str]) -> Detector:
    """Return a copy of `model` in int8, calibrated on `batches`. The layers named in `exact` stay in fp32."""
    lowered = deepcopy(model)
    layers = [
        layer
        for name, layer in plain_layers(lowered).items()
        if name not in exact and layer.weight.shape[1] >= MIN_INPUTS and getattr(layer, "groups", 1) == 1
    ]
    for layer, (inputs, outputs) in _ranges(lowered, layers, batches).items():
        run_as(layer, Int8Product(layer, inputs) if is_product(layer) else Int8Conv(layer, inputs, outputs))
    return lowered


class HalfLayer(nn.Module):
    """A convolution or a linear layer that computes in fp16. Its input and its output are fp32."""

    def __init__(self, layer: ConvOrLinear) -> None:
        super().__init__()
        weight, bias = weight_and_bias(layer)
        self.weight, self.bias = nn.Buffer(weight.half()), nn.Buffer(bias.half())
        self.function = _function(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x.half(), self.weight, self.bias).float()


class Rounding(nn.Module):
    """Rounds activations to 256 levels that cover the range `seen`. One of the levels is exactly 0."""

    def __init__(self, seen: Range) -> None:
        super().__init__()
        low, high = seen.low.min().clamp(max=0), seen.high.max().clamp(min=1e-6)
        self.scale = nn.Buffer((high - low) / 255)
        self.zero_point = nn.Buffer((-low / self.scale).round().to(torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        return round_to_uint8(x, self.scale, self.zero_point)


class Int8Weight(nn.Module):
    """A weight that is stored in int8, with one scale for each output channel."""

    def __init__(self, weight: Tensor, axis: int) -> None:
        super().__init__()
        by_output = weight.movedim(axis, -1)
        scales = by_output.abs().flatten(0, -2).amax(0).clamp(min=1e-12) / MAX_WEIGHT
        self.values = nn.Buffer((by_output / scales).round().to(torch.int8).movedim(-1, axis).contiguous())
        self.scales = nn.Buffer(scales)
        self.zero_points = nn.Buffer(torch.zeros_like(scales, dtype=torch.int8))
        self.axis = axis

    def forward(self) -> Tensor:
        return from_int8(self.values, self.scales, self.zero_points, self.axis)


class Int8Product(nn.Module):
    """A linear layer or a 1×1 convolution, computed as an int8 matrix product with a float result.

    A few input channels may have far larger values than the rest. As in SmoothQuant (Xiao et al., 2023), each
    channel is scaled down and its weights are scaled up, until both have the same range.
    """

    def __init__(self, layer: ConvOrLinear, inputs: Range) -> None:
        super().__init__()
        weight, bias = weight_and_bias(layer)
        weight, sizes = weight.flatten(1).T, torch.maximum(-inputs.low, inputs.high)
        factors = (weight.abs().amax(1).clamp(min=1e-5) / sizes.clamp(min=sizes.max() / 100 + 1e-6)).sqrt()
        self.factors, self.bias = nn.Buffer(factors), nn.Buffer(bias)
        self.rounding = Rounding(Range(inputs.low * factors, inputs.high * factors))
        self.weight = Int8Weight(weight / factors[:, None], axis=1)
        self.is_conv = isinstance(layer, nn.Conv2d)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1) if self.is_conv else x
        product = self.rounding(x * self.factors) @ self.weight()
        # Without the extra axis, ONNX Runtime joins the product and the sum into a Gemm in floats.
        y = (product[None] + self.bias).squeeze(0)
        return y.permute(0, 3, 1, 2) if self.is_conv else y


class Int8Conv(nn.Module):
    """A convolution in int8. Its output is rounded too, because ONNX Runtime otherwise computes in floats."""

    def __init__(self, layer: ConvOrLinear, inputs: Range, outputs: Range) -> None:
        super().__init__()
        weight, bias = weight_and_bias(layer)
        self.before, self.after, self.function = Rounding(inputs), Rounding(outputs), _function(layer)
        self.weight, self.bias = Int8Weight(weight, axis=0), nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.function(self.before(x), self.weight(), self.bias))


def plain_layers(model: nn.Module) -> dict[str, Any]:
    """Return the convolutions and linear layers by name, without subclasses from other libraries."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d, FastLinear, FastConv, FoldedConv)
        and getattr(layer, "padding_mode", "zeros") == "zeros"
    }


def run_as(layer: nn.Module, replacement: nn.Module) -> None:
    """Make `layer` run `replacement`. It stays in place, because its parent may read its attributes."""
    layer.add_module("replacement", replacement)
    vars(layer)["forward"] = replacement.forward


def is_product(layer: ConvOrLinear) -> bool:
    """Return whether the layer is a plain matrix product: a linear layer or a 1×1 convolution."""
    if isinstance(layer, nn.Linear):
        return True
    return layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0)


def _function(layer: ConvOrLinear) -> Callable[..., Tensor]:
    if isinstance(layer, nn.Linear):
        return F.linear
    return partial(
        F.conv2d, stride=layer.stride, padding=layer.padding, dilation=layer.dilation, groups=layer.groups
    )


@torch.no_grad()
def weight_and_bias(layer: ConvOrLinear) -> tuple[Tensor, Tensor]:
    weight, bias = layer.folded() if isinstance(layer, FoldedConv) else (layer.weight, layer.bias)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()
    return weight.detach().contiguous(), bias


def _ranges(
    model: Detector, layers: Iterable[ConvOrLinear], batches: Iterable[Batch]
) -> dict[ConvOrLinear, list[Range]]:
    """Run the model on `batches`, and return the input range and the output range of each layer that ran."""
    ranges: dict[ConvOrLinear, list[Range]] = {}

    def note(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        rows = (each.movedim(axis, -1).flatten(0, -2) for each in (inputs[0], output))
        now = [Range(each.amin(0), each.amax(0)) for each in rows]
        ranges[layer] = [
            Range(torch.minimum(a.low, b.low), torch.maximum(a.high, b.high))
            for a, b in zip(now, ranges.get(layer, now), strict=True)
        ]

    hooks = [layer.register_forward_hook(note) for layer in layers]
    for batch in batches:
        model.detect(batch.images, batch.sizes)
    for hook in hooks:
        hook.remove()
    return ranges
