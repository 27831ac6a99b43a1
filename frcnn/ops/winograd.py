"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), for float32 on a CPU.

Each 4×4 tile of the output costs 36 multiplications a channel pair in place of 144, as 36 matrix products.
cuDNN does this by itself; PyTorch's CPU kernels do not. The rounding error is about 1e-5 of the output.

B images, T tiles, C input channels, K output channels.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# One axis of each transform: from 6 inputs, 3 kernel taps and 6 products.
INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
BLOCK_VALUES = 1 << 16  # tiles × channels transformed at once, to stay in the cache


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, channels-last."""
    return _Winograd.apply(x, weight, bias)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _convolve(gradient, weight.flip(2, 3).transpose(0, 1), None) if for_x else None,
            _weight_gradient(x, gradient) if for_weight else None,
            gradient.sum((0, 2, 3)) if for_bias else None,
        )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (images, channels, height, width), outputs = x.shape, weight.shape[0]
    to_input, to_output = _both_axes(INPUT), _both_axes(OUTPUT)
    kernels = (_both_axes(KERNEL) @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, channels).mT
    result = torch.empty(images, outputs, height, width, memory_format=torch.channels_last)
    for block in _blocks(x):
        products = _transformed(_tiles(x, block, margin=1), to_input) @ kernels  # [36, T, K]
        if bias is not None:
            products[7] += bias  # the product that reaches all 16 outputs with weight 1
        target = result[block[0], :, block[1]].permute(0, 2, 3, 1)
        tiles = (to_output @ products.view(36, -1)).view(4, 4, len(target), -1, -(-width // 4), outputs)
        pixels = tiles.permute(2, 3, 0, 4, 1, 5)
        if target.numel() == pixels.numel():
            target.view(pixels.shape).copy_(pixels)
        else:
            target.copy_(pixels.flatten(3, 4).flatten(1, 2)[:, : target.shape[1], :width])
    return result


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    to_input, from_output = _both_axes(INPUT), _both_axes(OUTPUT).T
    total = x.new_zeros(36, gradient.shape[1], x.shape[1])
    for block in _blocks(x):
        by_product = _transformed(_tiles(gradient, block, margin=0), from_output)
        total.baddbmm_(by_product.mT, _transformed(_tiles(x, block, margin=1), to_input))
    return (_both_axes(KERNEL).T @ total.view(36, -1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


def _blocks(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of the images and of the pixel rows: a band of one large image, or several small images."""
    images, channels, height, width = x.shape
    tile_rows = max(1, max(BLOCK_VALUES // channels, 256) // -(-width // 4))
    bands = -(-height // (4 * tile_rows))
    rows, together = 4 * -(-height // (4 * bands)), max(1, 4 * tile_rows // height)
    for image in range(0, images, together):
        for top in range(0, height, rows):
            yield slice(image, image + together), slice(top, min(top + rows, height))


def _tiles(x: Tensor, block: tuple[slice, slice], margin: int) -> Tensor:
    """The block's 4×4 tiles with `margin` pixels around each: `[side, side, B, rows, columns, C]`."""
    (images, rows), (height, width) = block, x.shape[2:]
    top, bottom = rows.start - margin, rows.stop + -rows.stop % 4 + margin
    band = x[images, :, max(top, 0) : bottom].permute(0, 2, 3, 1)
    padded = F.pad(band, (0, 0, margin, -width % 4 + margin, max(-top, 0), max(bottom - height, 0)))
    return padded.unfold(1, 4 + 2 * margin, 4).unfold(2, 4 + 2 * margin, 4).permute(4, 5, 0, 1, 2, 3)


def _transformed(tiles: Tensor, transform: Tensor) -> Tensor:
    """`[36, T, C]`."""
    return (transform @ tiles.reshape(transform.shape[1], -1)).view(36, -1, tiles.shape[-1])


def _both_axes(transform: tuple[tuple[float, ...], ...]) -> Tensor:
    one_axis = torch.tensor(transform, dtype=torch.float32)
    return torch.kron(one_axis, one_axis)
