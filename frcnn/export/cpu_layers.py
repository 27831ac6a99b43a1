"""Rewriting a model's layers in the form that the ONNX runtimes run fastest on a CPU.

The new layers compute the same values, and also run in PyTorch. The backbone stays channels-first, as ONNX's
convolutions require. The pyramid and the RPN become channels-last, as RoIAlign requires. The runtimes remove
the transposes that then lie back to back.
"""

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from frcnn.export.precision import is_product, plain_layers, run_as, weight_and_bias
from frcnn.models.detector import Detector
from frcnn.models.fast_conv import MIN_CHANNELS

PYRAMID_LAYERS = ("fpn.", "rpn_head.", "towers.")  # the beginnings of these layers' names


def use_cpu_layers(model: Detector) -> None:
    """Replace layers of the fp32 `model` in place. The model can no longer be trained."""
    for name, layer in plain_layers(model).items():
        if name.startswith(PYRAMID_LAYERS) and isinstance(layer, nn.Conv2d) and layer.groups == 1:
            if is_product(layer):
                run_as(layer, ChannelsLastProduct(layer))
            elif _suits_winograd(layer):
                run_as(layer, WinogradConv(layer))
    for norm in [each for each in model.modules() if type(each) is LayerNorm2d and each.elementwise_affine]:
        run_as(norm, ChannelsFirstNorm(norm))


class ChannelsLastProduct(nn.Module):
    """A 1×1 convolution, computed as a linear layer on each cell."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        weight, bias = weight_and_bias(layer)
        self.weight, self.bias = nn.Buffer(weight.flatten(1).T.contiguous()), nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) @ self.weight + self.bias).permute(0, 3, 1, 2)


class WinogradConv(nn.Module):
    """A 3×3 convolution by Winograd's algorithm, which neither runtime has."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = map(nn.Buffer, weight_and_bias(layer))

    def forward(self, x: Tensor) -> Tensor:
        return _winograd_conv(x.permute(0, 2, 3, 1), self.weight, self.bias).permute(0, 3, 1, 2)


class ChannelsFirstNorm(nn.Module):
    """A LayerNorm over the channels of `[B, C, H, W]`, without the two transposes that timm uses."""

    def __init__(self, norm: LayerNorm2d) -> None:
        super().__init__()
        self.scale, self.shift = (
            nn.Buffer(each.detach()[:, None, None]) for each in (norm.weight, norm.bias)
        )
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdim=True)
        return (
            centred * ((centred * centred).mean(1, keepdim=True) + self.eps).rsqrt() * self.scale + self.shift
        )


@torch.library.custom_op("frcnn::winograd_conv", mutates_args=())
def _winograd_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1).contiguous()


@_winograd_conv.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:3], len(weight))


def _suits_winograd(layer: nn.Conv2d) -> bool:
    is_plain = layer.kernel_size == (3, 3) and layer.stride == layer.dilation == layer.padding == (1, 1)
    return is_plain and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
