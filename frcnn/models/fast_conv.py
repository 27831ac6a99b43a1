"""A drop-in `Conv2d` that takes Winograd's route where that is faster."""

import torch
from torch import Tensor, nn

from frcnn.ops.winograd import winograd_conv

MIN_CHANNELS, MIN_PIXELS = 64, 600  # below these, transforming costs more than it saves


class FastConv(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return (
            winograd_conv(x, weight, bias)
            if self._suits_winograd(x)
            else super()._conv_forward(x, weight, bias)
        )

    def _suits_winograd(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or x.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
            return False
        height, width = x.shape[2:]
        return (
            x.dtype == torch.float32
            and (self.kernel_size, self.groups, self.padding_mode) == ((3, 3), 1, "zeros")
            and self.stride == self.padding == self.dilation == (1, 1)
            and min(self.in_channels, self.out_channels) >= MIN_CHANNELS
            and height * width >= MIN_PIXELS
        )


def use_fast_convs(model: nn.Module) -> None:
    """The parameters and the state dict stay as they are."""
    for module in model.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = FastConv
