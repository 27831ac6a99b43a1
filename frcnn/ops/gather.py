"""Weighted sums of table rows: the one operation under RoIAlign and the sampled RPN."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def weighted_gather(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`(table[rows] * weights[..., None]).sum(-2)`, without that large intermediate.

    `table` is `[cells, C]`; `rows` and `weights` are `[..., taps]`. Only the table gets a gradient.
    """
    taps = rows.shape[-1]
    if torch.compiler.is_exporting():  # ONNX has no such operator, so the intermediate is made in parts
        parts = zip(rows.unbind(-3), weights.unbind(-3), strict=True)
        return torch.stack([(by[..., None, :] @ F.embedding(at, table)).squeeze(-2) for at, by in parts], -3)
    sums = _WeightedGather.apply(table, rows.reshape(-1, taps), weights.reshape(-1, taps).to(table.dtype))
    return sums.view(*rows.shape[:-1], table.shape[1])


class _WeightedGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.cells = table.shape[0]
        return F.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The transpose is a gather too: with the taps sorted by row, each row of the table is one bag of
        # output gradients. That needs no atomic additions, so the result is deterministic.
        rows, weights = ctx.saved_tensors
        sorted_rows, order = rows.flatten().sort(stable=True)
        starts = torch.searchsorted(sorted_rows, torch.arange(ctx.cells, device=rows.device))
        table_gradient = F.embedding_bag(
            order // rows.shape[1],
            gradient.contiguous(),
            starts,
            per_sample_weights=weights.flatten()[order],
            mode="sum",
        )
        return table_gradient, None, None
