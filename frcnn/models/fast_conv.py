"""Replacements for `Conv2d` and `Linear` that use a faster algorithm on a CPU, where a layer has one."""

import torch
from torch import Tensor, nn

from frcnn.ops.depthwise import depthwise_conv
from frcnn.ops.onednn import has_onednn, linear
from frcnn.ops.winograd import winograd_conv

MIN_CHANNELS, MIN_PIXELS = 64, 600  # on smaller inputs, Winograd's algorithm costs more than it saves


class FastConv(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling() and x.device.type == "cpu" and self._keeps_size():
            is_inference = _is_float32_inference(self, x)
            # At inference with AVX-512, oneDNN's direct convolution is faster than Winograd's algorithm.
            if self._suits_winograd(x) and not (is_inference and _instruction_set() == "AVX512"):
                return winograd_conv(x, weight, bias)
            if is_inference:
                padding = (self.kernel_size[0] // 2,) * 2
                return torch.mkldnn_convolution(x, weight, bias, padding, (1, 1), (1, 1), self.groups)
            if self._is_wide_depthwise() and weight.requires_grad and torch.is_grad_enabled():
                return depthwise_conv(x, weight, bias)
        return super()._conv_forward(x, weight, bias)

    def _keeps_size(self) -> bool:
        reach = self.kernel_size[0] // 2
        return (
            self.kernel_size == (2 * reach + 1,) * 2
            and (self.padding, self.padding_mode) == ((reach, reach), "zeros")
            and self.stride == self.dilation == (1, 1)
        )

    def _suits_winograd(self, x: Tensor) -> bool:
        height, width = x.shape[2:]
        return (
            x.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and (self.kernel_size[0], self.groups) == (3, 1)
            and min(self.in_channels, self.out_channels) >= MIN_CHANNELS
            and height * width >= MIN_PIXELS
        )

    def _is_wide_depthwise(self) -> bool:
        """Return whether this is a depthwise layer with a large kernel, on x86, where oneDNN is slow."""
        return (
            self.groups == self.in_channels == self.out_channels
            and self.kernel_size[0] > 3
            and _instruction_set().startswith("AVX")
        )


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if _is_float32_inference(self, x) else super().forward(x)


def use_fast_convs(model: nn.Module) -> None:
    """Turn each `Conv2d` and `Linear` in `model` into its fast form. The state dict does not change."""
    for module in model.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = FastConv
        elif type(module) is nn.Linear:
            module.__class__ = FastLinear


def _is_float32_inference(layer: nn.Module, x: Tensor) -> bool:
    """Return whether oneDNN can run `layer` on `x`, and no gradient is needed."""
    return not (layer.training or torch.is_grad_enabled()) and has_onednn(x)


def _instruction_set() -> str:
    return torch.backends.cpu.get_cpu_capability()
