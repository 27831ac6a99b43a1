"""RoIAlign over a whole pyramid and batch, as one weighted gather.

B images, R RoIs per image, P bins per side, S samples per side of a bin, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.ops.gather import weighted_gather
from frcnn.ops.table import FeatureTable
from frcnn.structures.batch import constant
from frcnn.structures.boxes import area

CANONICAL_SIZE, CANONICAL_STRIDE = 224, 16  # the FPN paper pools an ImageNet-sized box at stride 16


def roi_align(
    table: FeatureTable, rois: Tensor, strides: Sequence[int], bins: int, samples: int, aligned: bool
) -> Tensor:
    """Pool `rois` `[B, R, 4]`, each from the one of `strides` that suits its size, to `[B, R, P, P, C]`."""
    known_strides = constant(strides, rois.device, torch.float32)
    ideal_stride = CANONICAL_STRIDE * area(rois).sqrt() / CANONICAL_SIZE * (1 + 1e-6)
    # The first stride is compared too, since ONNX Runtime before 1.32 cannot sum over an empty axis.
    level = ((ideal_stride[..., None] >= known_strides).sum(-1) - 1).clamp(min=0)
    first, rows, columns = table.layout(strides, level)

    x1, y1, x2, y2 = (rois / known_strides[level][..., None]).unbind(-1)
    y, y_weights = _taps(y1, y2, rows, bins, samples, aligned)
    x, x_weights = _taps(x1, x2, columns, bins, samples, aligned)

    # Bilinear weights are separable: a bin's taps are every pair of one of its y taps and one of its x taps.
    row_starts = first[..., None, None] + y * columns[..., None, None]
    cells = row_starts[:, :, :, None, :, None] + x[:, :, None, :, None, :]
    weights = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
    return weighted_gather(table.cells, cells.flatten(-2), weights.flatten(-2))


def _taps(
    low: Tensor, high: Tensor, length: Tensor, bins: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights, both `[B, R, P, 2S]`."""
    start, extent = (low - 0.5, high - low) if aligned else (low, (high - low).clamp(min=1))
    points = bins * samples
    fractions = ((torch.arange(points, device=low.device) + 0.5) / points).view(bins, samples)
    position = start[..., None, None] + extent[..., None, None] * fractions

    # A sample within one cell of the map takes the edge's value. One further out counts as zero.
    last = length[..., None, None] - 1
    share = ((position >= -1) & (position <= last + 1)) / samples
    position = torch.minimum(position.clamp(min=0), last)
    before = position.long()
    after = torch.minimum(before + 1, last)
    past = position - before
    return torch.cat([before, after], dim=-1), torch.cat([(1 - past) * share, past * share], dim=-1)
