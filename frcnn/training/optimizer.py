"""The optimiser, its schedule, and the moving average of the weights."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn

from frcnn.config.train import Train
from frcnn.models.detector import Detector

DEPTHS = 6  # the backbone's layers fall into this many groups for layer-wise decay


def make_optimizer(model: Detector, config: Train) -> tuple[torch.optim.Optimizer, list[float]]:
    """The optimiser, and the factor on the learning rate for each of its groups."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decay = config.weight_decay
    if decay is None:
        decay = 1e-4 if config.optimizer == "sgd" else 0.05
    backbone = list(model.backbone.parameters())  # from the input on
    factors = {
        parameter: config.backbone_lr * config.layer_decay ** (DEPTHS - 1 - DEPTHS * i // len(backbone))
        for i, parameter in enumerate(backbone)
    }
    members: dict[tuple[float, float, bool], list[nn.Parameter]] = {(1, decay, True): [], (1, 0, False): []}
    for parameter in learning:
        is_weight = parameter.ndim > 1
        members.setdefault((factors.get(parameter, 1), decay * is_weight, is_weight), []).append(parameter)
    groups = [{"params": own, "weight_decay": decay} for (_, decay, _), own in members.items()]
    lr_factors = [factor for factor, _, _ in members]

    fused = learning[0].device.type in ("cpu", "cuda")
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, peak_lr(config), config.momentum, fused=fused)
        # Left to the fused kernel, these would hold garbage if the first step were skipped.
        for parameter in learning if config.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd, lr_factors
    return torch.optim.AdamW(
        groups, peak_lr(config), (config.momentum, config.beta2), fused=fused
    ), lr_factors


def step_unless(optimizer: torch.optim.Optimizer, skip: Tensor) -> None:
    """The fused kernels read the flag on the device, as they do for `GradScaler`, so the host need not."""
    if optimizer.defaults["fused"]:
        optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    elif not skip.is_meta and skip:
        return
    optimizer.step()


def peak_lr(config: Train) -> float:
    return config.lr or (0.00125 * config.batch_size if config.optimizer == "sgd" else 1e-4)


def learning_rate(config: Train, step: float, total_steps: int) -> float:
    """The learning rate for `step`, counted from 0."""
    warmup = min(config.warmup_steps, total_steps // 4)
    ramp = min(1, (step + 1) / warmup) if step < warmup else 1.0
    if config.schedule == "cosine":
        decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    else:
        decay = config.decay_factor ** sum(step >= round(at * total_steps) for at in config.decay_at)
    return peak_lr(config) * ramp * decay


class Ema:
    """The exponential moving average of a model's weights."""

    def __init__(self, model: Detector, decay: float) -> None:
        self.model, self.decay = deepcopy(model), decay
        averaged, live = (each.state_dict(keep_vars=True).values() for each in (self.model, model))
        changing = [
            (old.detach(), new.detach())
            for old, new in zip(averaged, live, strict=True)
            if new.requires_grad or (new.is_floating_point() and not isinstance(new, nn.Parameter))
        ]
        self.averaged, self.live = [old for old, _ in changing], [new for _, new in changing]

    def update(self, step: int) -> None:
        """The decay starts low, so that the random initial weights are soon forgotten."""
        torch._foreach_lerp_(self.averaged, self.live, 1 - min(self.decay, step / (step + 10)))
