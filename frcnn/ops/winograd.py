"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), for float32 on a CPU.

Each 4×4 tile of the output costs 36 multiplications per channel pair in place of 144, as 36 matrix products.
cuDNN does this by itself; PyTorch's CPU kernels do not. The rounding error is about 1e-5 of the output.

Shapes: B images, T tiles, C input channels, K output channels.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The three transforms along one axis. They take 6 inputs, 3 kernel values and 6 products respectively.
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
    """Return `F.conv2d(x, weight, bias, padding=1)` in channels-last memory."""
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
    to_input, to_output = x.new_tensor(INPUT), x.new_tensor(OUTPUT)
    kernels = (_kernel_transform() @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(6, 6, outputs, channels)
    result = torch.empty(images, outputs, height, width, memory_format=torch.channels_last)
    for block in _blocks(x):
        target = result[block[0], :, block[1]].permute(0, 2, 3, 1)
        rows = len(target) * -(-target.shape[1] // 4)
        tiles = rows * _pitch(width) // 4
        along_x = x.new_empty(6, tiles, 4, outputs)
        for i, transformed in enumerate(_transformed(x, block, to_input)):
            products = transformed @ kernels[i].mT  # [6, T, K]
            if bias is not None and i == 1:
                products[1] += bias  # the product that reaches all 16 outputs with weight 1
            torch.bmm(to_output.expand(tiles, 4, 6), products.transpose(0, 1), out=along_x[i])
        pixels = torch.bmm(to_output.expand(rows, 4, 6), along_x.view(6, rows, -1).transpose(0, 1))
        target.copy_(pixels.view(len(target), -1, _pitch(width), outputs)[:, : target.shape[1], :width])
    return result


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    to_input, from_output = x.new_tensor(INPUT), x.new_tensor(OUTPUT).T.contiguous()
    total = x.new_zeros(6, 6, gradient.shape[1], x.shape[1])
    for block in _blocks(x):
        pairs = zip(_transformed(gradient, block, from_output), _transformed(x, block, to_input), strict=True)
        for i, (by_product, transformed) in enumerate(pairs):
            total[i].baddbmm_(by_product.mT, transformed)
    return (_kernel_transform().T @ total.view(36, -1)).view(3, 3, *total.shape[2:]).permute(2, 3, 0, 1)


def _blocks(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the images and pixel rows of each block: a band of one large image, or several small images."""
    images, channels, height, width = x.shape
    tile_rows = max(1, max(BLOCK_VALUES // channels, 256) // -(-width // 4))
    bands = -(-height // (4 * tile_rows))
    rows, together = 4 * -(-height // (4 * bands)), max(1, 4 * tile_rows // height)
    for image in range(0, images, together):
        for top in range(0, height, rows):
            yield slice(image, image + together), slice(top, min(top + rows, height))


def _transformed(x: Tensor, block: tuple[slice, slice], transform: Tensor) -> Iterator[Tensor]:
    """Yield the block's tiles with `transform` applied along both axes, in six parts of `[6, T, C]`.

    The tiles are overlapping views of the input, so they are not copied.
    """
    (images, rows), (_, channels, height, width), side = block, x.shape, transform.shape[1]
    margin = (side - 4) // 2
    top, bottom = rows.start - margin, rows.stop + -rows.stop % 4 + margin
    padding = (0, 0, margin, _pitch(width) - width - margin, max(-top, 0), max(bottom - height, 0))
    bands = F.pad(x[images, :, max(top, 0) : bottom].permute(0, 2, 3, 1), padding).flatten(2)
    strips = bands.unfold(1, side, 4).mT  # [B, rows of tiles, side, pixels × C]

    # Rows lie end to end, so the zero that pads the start of a row also pads the end of the previous row.
    tiles = strips.shape[:2].numel() * _pitch(width) // 4
    along_y = x.new_empty(6, (4 * tiles + 2 * margin) * channels)
    along_y[:, 4 * tiles * channels :] = 0
    by_strip = along_y[:, : 4 * tiles * channels].unflatten(1, (*strips.shape[:2], -1)).permute(1, 2, 0, 3)
    for image, out in zip(strips, by_strip, strict=True):
        torch.bmm(transform.expand(len(image), 6, side), image, out=out)
    for part in along_y:
        windows = part.view(-1, channels).unfold(0, side, 4).mT
        yield torch.bmm(transform.expand(tiles, 6, side), windows).transpose(0, 1)


def _pitch(width: int) -> int:
    """Return the width rounded up to whole tiles, with room for at least one pixel of padding."""
    return 4 * (width // 4 + 1)


def _kernel_transform() -> Tensor:
    return torch.kron(torch.tensor(KERNEL), torch.tensor(KERNEL))
