"""Weighted sums of table rows. RoIAlign and the RPN at the sampled anchors are both built on them.

A training step reads the same large table two or three times. Autograd would make a gradient of the table's
size for each read and add them up. Here the reads are chained, so they all add into a single gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RowTable:
    """A table of `values` `[rows, C]` from which weighted sums of rows are read."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._link = values  # the next read sends the table's gradient to this tensor

    def weighted_sum(self, index: Tensor, weights: Tensor) -> Tensor:
        """Return `(values[index] * weights[..., None]).sum(-2)`, without that large intermediate tensor.

        `index` and `weights` are `[..., taps]`, where a tap is one term of a sum. Only `values` gets a
        gradient.
        """
        if torch.compiler.is_exporting():
            return _exportable_weighted_sum(self.values, index, weights)
        taps, values = index.shape[-1], self.values.detach()
        sums, link = _WeightedSum.apply(
            self._link, values, index.reshape(-1, taps), weights.reshape(-1, taps).to(values.dtype)
        )
        # Compiled code fuses the additions of the gradients by itself, so its reads are not chained.
        if sums.requires_grad and not torch.compiler.is_compiling():
            self._link = link
        return sums.view(*index.shape[:-1], values.shape[1])


@torch.library.custom_op("frcnn::weighted_sum", mutates_args=())
def _exportable_weighted_sum(values: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """`RowTable.weighted_sum` as one operator, which the exporter translates to suit the runtime."""
    return (values[index] * weights[..., None]).sum(-2)


@_exportable_weighted_sum.register_fake
def _(values: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return values.new_empty(*index.shape[:-1], values.shape[1])


class _WeightedSum(torch.autograd.Function):
    """The autograd function behind `RowTable.weighted_sum`.

    Besides the sums, it returns a placeholder called the link, which the next read of the table takes as an
    input. The link's gradient is the table's gradient from all later reads.
    """

    @staticmethod
    def forward(
        ctx: Any, link: Tensor, values: Tensor, index: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(index, weights)
        ctx.rows, ctx.chained = len(values), not torch.compiler.is_compiling()
        if ctx.chained:
            ctx.set_materialize_grads(False)
        sums = F.embedding_bag(index, values, per_sample_weights=weights, mode="sum")
        return sums, values.new_empty(1, 1).expand_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, total: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            index, weights = ctx.saved_tensors
            total = _add_gradient(total if ctx.chained else None, gradient, index, weights, ctx.rows)
        return total, None, None, None


def _add_gradient(
    total: Tensor | None, gradient: Tensor, index: Tensor, weights: Tensor, rows: int
) -> Tensor:
    """Return the table's gradient from one read, added in place to `total` if that is given.

    With the taps sorted by row, the gradient of a row is itself a weighted sum, over a run of the taps.
    Each row gets only one such sum, so the result is deterministic on a GPU too.
    """
    tap_rows, order = index.flatten().sort(stable=True)

    def gradient_of(wanted_rows: Tensor) -> Tensor:
        """Where a row is listed several times, its last entry gets the sum and the others get zeros."""
        starts = torch.searchsorted(tap_rows, wanted_rows)
        sources, factors = order // index.shape[1], weights.flatten()[order]
        return F.embedding_bag(sources, gradient.contiguous(), starts, per_sample_weights=factors, mode="sum")

    if total is not None and len(tap_rows) < rows // 2:  # few rows were read, so only those are updated
        return total.index_add_(0, tap_rows, gradient_of(tap_rows))
    every_row = gradient_of(torch.arange(rows, device=index.device))
    return every_row if total is None else total.add_(every_row)
