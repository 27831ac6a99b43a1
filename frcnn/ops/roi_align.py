"""RoIAlign over a whole pyramid and batch, as weighted sums of the rows of one table.

Shapes: B images, R RoIs in each image, P bins on each side, S samples on each side of a bin, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.ops.table import FeatureTable
from frcnn.structures.batch import constant
from frcnn.structures.boxes import area

CANONICAL_SIZE, CANONICAL_STRIDE = 224, 16  # the FPN paper pools an ImageNet-sized box at stride 16


def roi_align(
    table: FeatureTable, rois: Tensor, strides: Sequence[int], bins: int, samples: int, aligned: bool
) -> Tensor:
    """Return the features `[B, R, P, P, C]` of `rois` `[B, R, 4]`, each from the level that suits its size.

    A RoI that is not finite gives meaningless features, but never an index outside the table.
    """
    known_strides = constant(strides, rois.device, torch.float32)
    ideal_stride = CANONICAL_STRIDE * area(rois).sqrt() / CANONICAL_SIZE * (1 + 1e-6)
    # The first stride is compared too, since ONNX Runtime before 1.32 cannot sum over an empty axis.
    level = ((ideal_stride[..., None] >= known_strides).sum(-1) - 1).clamp(min=0)
    first, rows, columns = table.layout(strides, level)

    x1, y1, x2, y2 = (rois / known_strides[level][..., None]).unbind(-1)
    y, y_weights = _taps(y1, y2, rows, bins, samples, aligned)
    x, x_weights = _taps(x1, x2, columns, bins, samples, aligned)

    # Bilinear weights are separable: a bin reads the cell at each pair of its rows and its columns.
    row_starts = first[..., None, None] + y * columns[..., None, None]
    cells = row_starts[:, :, :, None, :, None] + x[:, :, None, :, None, :]
    weights = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
    return table.cells.weighted_sum(cells.flatten(-2), weights.flatten(-2))


def _taps(
    low: Tensor, high: Tensor, length: Tensor, bins: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Return the cells that each bin reads along one axis, and their weights. Both are `[B, R, P, 2S]`."""
    start, extent = (low - 0.5, high - low) if aligned else (low, (high - low).clamp(min=1))
    points = bins * samples
    fractions = ((torch.arange(points, device=low.device) + 0.5) / points).view(bins, samples)
    position = start[..., None, None] + extent[..., None, None] * fractions

    # A sample within one cell of the map takes the edge's value. A sample further out counts as zero.
    last = length[..., None, None] - 1
    share = ((position >= -1) & (position <= last + 1)) / samples
    position = torch.minimum(torch.where(position > 0, position, 0), last)  # unlike `clamp`, this drops NaN
    before = position.long()
    after = torch.minimum(before + 1, last)
    past = position - before
    return torch.cat([before, after], dim=-1), torch.cat([(1 - past) * share, past * share], dim=-1)
