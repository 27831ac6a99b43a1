"""Top-k with a defined order among equal scores. Equal scores are common in half precision."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def top_k(scores: Tensor, eligible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the `k` best eligible scores in each row, and a mask of the valid ones.

    `scores` and `eligible` are `[B, N]`, and both results are `[B, min(k, N)]`, best first. Among equal
    scores the earlier comes first. NaN is never eligible.
    """
    if torch.compiler.is_exporting():
        return _exportable_top_k(scores, eligible, k)
    eligible = eligible & ~scores.isnan()
    index = _best(_sort_keys(scores, eligible), k)
    return index, eligible.gather(1, index)


def top_k_in_spans(scores: Tensor, eligible: Tensor, k: int, spans: Sequence[slice]) -> tuple[Tensor, Tensor]:
    """Return the results of `top_k` within each of the `spans` of a row, joined end to end."""
    if torch.compiler.is_exporting():
        found = [_exportable_top_k(scores[:, span], eligible[:, span], k) for span in spans]
        indices = [index + span.start for (index, _), span in zip(found, spans, strict=True)]
        return torch.cat(indices, dim=1), torch.cat([valid for _, valid in found], dim=1)
    eligible = eligible & ~scores.isnan()
    keys = _sort_keys(scores, eligible)
    index = torch.cat([_best(keys[:, span], k) + span.start for span in spans], dim=1)
    return index, eligible.gather(1, index)


def compact(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the true entries in each row of `keep`, in order, as `trimmed` returns them."""
    return trimmed(*top_k(torch.zeros_like(keep, dtype=torch.float32), keep, keep.shape[1]))


def trimmed(index: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return a result of `top_k` without the columns that are padding in every row, to save later work.

    At least one column stays. The host waits for the count, so training on a GPU must not call this.
    """
    if torch.compiler.is_exporting():
        length = _columns_in_use(valid).item()
        torch._check(length >= 1)
        columns = torch.arange(length, device=valid.device)
        return index.index_select(1, columns), valid.index_select(1, columns)
    if type(valid) is not Tensor or valid.is_meta:
        return index, valid  # such tensors have no values to count
    count = max(1, int(valid.any(0).sum()))
    return index[:, :count], valid[:, :count]


@torch.library.custom_op("frcnn::columns_in_use", mutates_args=())
def _columns_in_use(valid: Tensor) -> Tensor:
    """The number of columns that `trimmed` keeps. A graph with fixed shapes translates it as all columns."""
    return valid.any(0).sum().clamp(min=1)


@_columns_in_use.register_fake
def _(valid: Tensor) -> Tensor:
    return valid.new_empty((), dtype=torch.long)


def _sort_keys(scores: Tensor, eligible: Tensor) -> Tensor:
    """Return distinct integers that sort as the scores do, with the entries that are not eligible lowest."""
    # The bits of a float sort as the float does, once those of a negative number are inverted.
    bits = (scores.float() + 0.0).view(torch.int32).long()  # adding 0 turns -0.0 into 0.0
    rank = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).masked_fill(~eligible, -(2**31) + 1)
    return rank * 2**32 - torch.arange(scores.shape[1], device=scores.device)


def _best(keys: Tensor, k: int) -> Tensor:
    return keys.topk(torch.sym_min(k, keys.shape[1]), dim=1).indices


def _exportable_top_k(scores: Tensor, eligible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the result of `top_k` with ONNX's TopK, which already puts the first of equal scores first."""
    eligible = eligible & (scores > -torch.inf)  # not `isnan`, which OpenVINO gets wrong in fused operators
    scores, length = scores.masked_fill(~eligible, -torch.inf), scores.shape[1]
    if isinstance(length, int):
        best, index = scores.topk(min(k, length), dim=1)
        return index, best > -torch.inf
    # The length depends on the image size. Padding to at least `k` makes all later shapes constant.
    best, index = F.pad(scores, (0, k), value=-torch.inf).topk(k, dim=1)
    valid = best > -torch.inf
    return torch.where(valid, index, 0), valid
