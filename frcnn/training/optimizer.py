"""The optimiser, its schedule, and the moving average of the weights."""

import math

import torch
from torch import Tensor, nn

from frcnn.config.train import Train


def make_optimizer(model: nn.Module, config: Train) -> torch.optim.Optimizer:
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decay = config.weight_decay
    if decay is None:
        decay = 1e-4 if config.optimizer == "sgd" else 0.05
    groups = [
        {"params": [parameter for parameter in learning if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in learning if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    fused = learning[0].device.type in ("cpu", "cuda")
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, peak_rate(config), config.momentum, fused=fused)
        # Left to the fused kernel, these would hold garbage if the first step were skipped.
        for parameter in learning if config.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    return torch.optim.AdamW(groups, peak_rate(config), (config.momentum, 0.999), fused=fused)


def step_unless(optimizer: torch.optim.Optimizer, skip: Tensor) -> None:
    """The fused kernels read the flag on the device, as they do for `GradScaler`, so the host need not."""
    if optimizer.defaults["fused"]:
        optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    optimizer.step()


def peak_rate(config: Train) -> float:
    return config.lr or (0.00125 * config.batch_size if config.optimizer == "sgd" else 1e-4)


def learning_rate(config: Train, step: int, total_steps: int) -> float:
    """The rate for `step`, counted from 0."""
    warmup = min(config.warmup_steps, total_steps // 4)
    ramp = (step + 1) / warmup if step < warmup else 1.0
    if config.schedule == "cosine":
        decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    else:
        decay = config.decay_factor ** sum(step >= round(at * total_steps) for at in config.decay_at)
    return peak_rate(config) * ramp * decay


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """The decay starts low, so that the random initial weights are soon forgotten."""
    weight = 1 - min(decay, step / (step + 10))
    pairs = [
        (old, new)
        for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True)
        if new.is_floating_point()
    ]
    torch._foreach_lerp_([old for old, _ in pairs], [new for _, new in pairs], weight)
