"""Top-k with a defined order among equal scores, of which half precision gives many."""

import torch
import torch.nn.functional as F
from torch import Tensor


def top_k(scores: Tensor, eligible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's best `k` eligible entries, best first, and of equal scores the earlier first.

    Returns their indices and a validity mask, both `[B, min(k, N)]`. NaN is never eligible.
    """
    if torch.compiler.is_exporting():  # OpenVINO gets IsNaN wrong where it fuses it with other operators
        return _exported(scores, eligible & (scores > -torch.inf), k)
    eligible = eligible & ~scores.isnan()
    # A float's bits, with a negative one's reversed, sort as the float does. The index breaks ties.
    bits = (scores.float() + 0.0).view(torch.int32).long()  # adding 0 turns -0.0 into 0.0
    rank = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).masked_fill(~eligible, -(2**31) + 1)
    keys = rank * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    index = keys.topk(torch.sym_min(k, scores.shape[1]), dim=1).indices
    return index, eligible.gather(1, index)


def _exported(scores: Tensor, eligible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """ONNX's top-k breaks ties as wanted. A row of open length is padded, which fixes all later shapes."""
    scores, length = scores.masked_fill(~eligible, -torch.inf), scores.shape[1]
    if isinstance(length, int):
        best, index = scores.topk(min(k, length), dim=1)
        return index, best > -torch.inf
    best, index = F.pad(scores, (0, k), value=-torch.inf).topk(k, dim=1)
    valid = best > -torch.inf
    return torch.where(valid, index, 0), valid
