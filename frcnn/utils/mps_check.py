"""Checking the operators that frcnn needs on Apple's GPU, where support varies with PyTorch and macOS."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.utils.errors import first_line


@cache
def mps_fault() -> str:
    """Return what goes wrong on Apple's GPU, or an empty string if its results match the CPU's."""
    try:
        found = [each.cpu() for each in _unusual_operators(torch.device("mps"))]
        torch.testing.assert_close(found, _unusual_operators(torch.device("cpu")), atol=1e-3, rtol=1e-3)
    except Exception as error:  # missing operators, failed kernels and wrong results raise different types
        return first_line(error)
    return ""


def _unusual_operators(device: torch.device) -> list[Tensor]:
    """Return results of the operators behind RoIAlign, sampling, top-k, NMS and a channels-last gradient."""
    import torchvision

    generator = torch.Generator().manual_seed(0)
    table, weights, corners = (torch.rand(12, size, generator=generator).to(device) for size in (8, 4, 2))
    keys = torch.randint(1 << 32, (12, 4), generator=generator).to(device)
    keys = ((keys ^ (keys >> 16)) * 0x45D9F3B).flatten()
    ordered, order = keys.sort(stable=True)

    image = table.view(1, 3, 4, 8).permute(0, 3, 1, 2).clone().requires_grad_()
    with torch.enable_grad():
        convolved = F.conv2d(image, table[:9].T.reshape(8, 1, 3, 3), padding=1, groups=8)
        F.layer_norm(F.interpolate(convolved, scale_factor=2).permute(0, 2, 3, 1), [8])[
            ..., 0
        ].sum().backward()
    assert image.grad is not None
    return [
        F.embedding_bag((keys % 12).view(12, 4), table, per_sample_weights=weights, mode="sum"),
        order,
        keys.topk(5).indices,
        torch.searchsorted(ordered, keys),
        *(ordered >> 56).unique_consecutive(return_counts=True),
        table.view(torch.int32).long(),
        torchvision.ops.nms(torch.cat([corners, corners + 1], dim=1), weights[:, 0].contiguous(), 0.5),
        image.grad,
    ]
