"""RoIAlign over a whole pyramid and batch, as weighted sums of the rows of one table.

Shapes: B images, R RoIs in each image, P bins on each side, S samples on each side of a bin, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.ops.table import FeatureTable
from frcnn.structures.batch import constant
from frcnn.structures.boxes import area
from frcnn.structures.rotated import turned

CANONICAL_SIZE, CANONICAL_STRIDE = 224, 16  # the FPN paper pools an ImageNet-sized box at stride 16


def roi_align(
    table: FeatureTable, rois: Tensor, strides: Sequence[int], bins: int, samples: int, aligned: bool
) -> Tensor:
    """Return the features `[B, R, P, P, C]` of `rois` `[B, R, 4]`, each from the level that suits its size.

    RoIs `[B, R, 5]` are rotated: each is turned clockwise about its centre by its fifth number, in radians.

    A RoI that is not finite gives meaningless features, but never an index outside the table.
    """
    known_strides = constant(strides, rois.device, torch.float32)
    ideal_stride = CANONICAL_STRIDE * area(rois[..., :4]).sqrt() / CANONICAL_SIZE * (1 + 1e-6)
    # The first stride is compared too, since ONNX Runtime before 1.32 cannot sum over an empty axis.
    level = ((ideal_stride[..., None] >= known_strides).sum(-1) - 1).clamp(min=0)
    first, rows, columns = table.layout(strides, level)

    x1, y1, x2, y2 = (rois[..., :4] / known_strides[level][..., None]).unbind(-1)
    x, y = _positions(x1, x2, bins, samples, aligned), _positions(y1, y2, bins, samples, aligned)
    if rois.shape[-1] == 5:
        return table.cells.weighted_sum(*_rotated_taps(x, y, rois[..., 4], first, rows, columns))
    (y, y_weights), (x, x_weights) = _taps(y, rows, 1 / samples), _taps(x, columns, 1 / samples)

    # Bilinear weights are separable: a bin reads the cell at each pair of its rows and its columns.
    row_starts = first[..., None, None] + y * columns[..., None, None]
    cells = row_starts[:, :, :, None, :, None] + x[:, :, None, :, None, :]
    weights = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
    return table.cells.weighted_sum(cells.flatten(-2), weights.flatten(-2))


def _rotated_taps(
    x: Tensor, y: Tensor, angles: Tensor, first: Tensor, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cells that each bin of a rotated RoI reads, and their weights, as `[B, R, P, P, 4S²]`.

    `x` and `y` are the sample points `[B, R, P, S]` before the RoI is turned.
    """
    bins, samples = x.shape[2:]
    x, y = torch.broadcast_tensors(x[:, :, None, :, None, :], y[:, :, :, None, :, None])
    points = torch.stack([x.flatten(2), y.flatten(2)], dim=-1)
    centres = points.mean(2, keepdim=True)
    x, y = (centres + turned(points - centres, angles[..., None])).split(1, dim=-1)
    (y, y_weights), (x, x_weights) = _taps(y, rows, 1 / samples), _taps(x, columns, 1 / samples)
    cells = (first[..., None, None] + y * columns[..., None, None])[..., None] + x[..., None, :]
    weights = y_weights[..., None] * x_weights[..., None, :]
    return cells.flatten(2).unflatten(2, (bins, bins, -1)), weights.flatten(2).unflatten(2, (bins, bins, -1))


def _positions(low: Tensor, high: Tensor, bins: int, samples: int, aligned: bool) -> Tensor:
    """Return the sample points `[B, R, P, S]` of each RoI along one axis, in cells."""
    start, extent = (low - 0.5, high - low) if aligned else (low, (high - low).clamp(min=1))
    points = bins * samples
    fractions = ((torch.arange(points, device=low.device) + 0.5) / points).view(bins, samples)
    return start[..., None, None] + extent[..., None, None] * fractions


def _taps(position: Tensor, length: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Return the two cells beside each `position` `[B, R, P, S]`, and their weights, as `[B, R, P, 2S]`."""
    # A sample within one cell of the map takes the edge's value. A sample further out counts as zero.
    last = length[..., None, None] - 1
    share = ((position >= -1) & (position <= last + 1)) * weight
    position = torch.minimum(torch.where(position > 0, position, 0), last)  # unlike `clamp`, this drops NaN
    before = position.long()
    after = torch.minimum(before + 1, last)
    past = position - before
    return torch.cat([before, after], dim=-1), torch.cat([(1 - past) * share, past * share], dim=-1)
