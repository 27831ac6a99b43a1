"""Float32 matrix products through oneDNN, without a gradient.

On x86, PyTorch sends these products to MKL, which takes twice as long as oneDNN on AMD's processors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def has_onednn(x: Tensor) -> bool:
    """Return whether `x` holds float32 values on an x86 CPU, outside autocast and compiled code."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.device.type == "cpu"
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, through oneDNN where `has_onednn` allows it."""
    if not has_onednn(x):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
