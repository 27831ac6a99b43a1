"""A depthwise convolution that computes the gradient of its kernel with a forward convolution.

For a ConvNeXt's 7×7 kernels, oneDNN's own backward pass takes 10 to 50 times as long as the forward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.conv2d` on a CPU, with one square kernel of odd size per channel and same-size padding."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _DepthwiseConv.apply(x, weight, bias)


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, padding=weight.shape[3] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        channels, padding = len(weight), weight.shape[3] // 2
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = F.conv2d(gradient, weight.flip(2, 3), padding=padding, groups=channels)
        if ctx.needs_input_grad[1]:  # convolve each image, using the gradient of its output as the kernel
            padded = F.pad(x, [padding] * 4).contiguous(memory_format=torch.channels_last)
            pairs = zip(padded.split(1), gradient[:, :, None], strict=True)
            of_weight = torch.cat([F.conv2d(image, by, groups=channels) for image, by in pairs])
            # DistributedDataParallel warns unless a gradient has the strides of its parameter.
            of_weight = torch.empty_like(weight).copy_(of_weight.sum(0)[:, None])
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3))
        return of_x, of_weight, of_bias
