"""Top-k with a defined order among equal scores, of which half precision gives many."""

import torch
from torch import Tensor


def top_k(scores: Tensor, eligible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's best `k` eligible entries, best first, and of equal scores the earlier first.

    Returns their indices and a validity mask, both `[B, min(k, N)]`. NaN is never eligible.
    """
    eligible = eligible & ~scores.isnan()
    count = torch.sym_min(k, scores.shape[1])
    if torch.compiler.is_exporting():  # ONNX has no view of the bits, and its top-k breaks ties this way
        index = scores.masked_fill(~eligible, -torch.inf).topk(count, dim=1).indices
        return index, eligible.gather(1, index)
    # A float's bits, with a negative one's reversed, sort as the float does. The index breaks ties.
    bits = (scores.float() + 0.0).view(torch.int32).long()  # adding 0 turns -0.0 into 0.0
    rank = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).masked_fill(~eligible, -(2**31) + 1)
    keys = rank * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    index = keys.topk(count, dim=1).indices
    return index, eligible.gather(1, index)
