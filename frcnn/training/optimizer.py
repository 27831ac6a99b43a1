"""The optimiser, its schedule, and the moving average of the weights."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.train import Train
from frcnn.models.detector import Detector
from frcnn.training.muon import Muon

DEPTHS = 6  # the backbone's layers fall into this many groups for layer-wise decay
LINEAR_SHARE = 0.7  # the share of a run over which the linear schedule falls to 0
# Muon updates the weight matrices whose names start with one of these. Output layers are left to AdamW.
HIDDEN_LAYERS = (
    "fpn.",
    "rpn_head.conv.",
    "roi_head.trunk.",
    "roi_head.mask_branch.trunk.",
    "roi_head.mask_branch.upsample.",
    "towers.class_tower.",
    "towers.box_tower.",
)


class _GroupSettings(NamedTuple):
    """What the parameters in one group of the optimiser have in common."""

    lr_factor: float
    is_weight: bool  # False for biases and norms, which have no weight decay
    orthogonalise: bool = False  # whether the group takes Muon's update


def make_optimizer(model: Detector, config: Train) -> tuple[torch.optim.Optimizer, list[float]]:
    """Return the optimiser, and the factor on the learning rate for each of its parameter groups."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decay = config.weight_decay
    if decay is None:
        decay = 1e-4 if config.optimizer == "sgd" else 0.05
    members = _grouped_parameters(model, config)
    groups = [
        {"params": parameters, "weight_decay": decay * group.is_weight, "orthogonalise": group.orthogonalise}
        for group, parameters in members.items()
    ]
    lr_factors = [group.lr_factor for group in members]

    fused = learning[0].device.type in ("cpu", "cuda")
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, peak_lr(config), config.momentum, fused=fused)
        # If the first step were skipped, the fused kernel would leave its new buffers uninitialised.
        for parameter in learning if config.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd, lr_factors
    kind = Muon if config.optimizer == "muon" else torch.optim.AdamW
    return kind(groups, peak_lr(config), (config.momentum, config.beta2), fused=fused), lr_factors


def _grouped_parameters(model: Detector, config: Train) -> dict[_GroupSettings, list[nn.Parameter]]:
    """Return the trainable parameters by group. Checkpoints rely on the order of the groups."""
    backbone = list(model.backbone.parameters())  # in order from the input
    factors = {
        parameter: config.backbone_lr * config.layer_decay ** (DEPTHS - 1 - DEPTHS * i // len(backbone))
        for i, parameter in enumerate(backbone)
    }
    members: dict[_GroupSettings, list[nn.Parameter]] = {
        _GroupSettings(1, True): [],
        _GroupSettings(1, False): [],
    }
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_weight = parameter.ndim > 1
            orthogonalise = config.optimizer == "muon" and is_weight and name.startswith(HIDDEN_LAYERS)
            group = _GroupSettings(factors.get(parameter, 1), is_weight, orthogonalise)
            members.setdefault(group, []).append(parameter)
    return members


def step_unless(optimizer: torch.optim.Optimizer, skip: Tensor) -> None:
    """Take an optimiser step unless `skip` is true. The host does not wait for the value of `skip`."""
    if optimizer.defaults["fused"]:
        optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    elif not skip.is_meta and skip:
        return
    optimizer.step()


def peak_lr(config: Train) -> float:
    """Return `train.lr`, or the optimiser's default if it is not set."""
    return config.lr or (0.00125 * config.batch_size if config.optimizer == "sgd" else 1e-4)


def learning_rate(config: Train, step: float, total_steps: int) -> float:
    """Return the learning rate for `step`, which counts from 0."""
    warmup = min(config.warmup_steps, total_steps // 4)
    ramp = min(1, (step + 1) / warmup) if step < warmup else 1.0
    if config.schedule == "cosine":
        decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    elif config.schedule == "linear":
        decay = min(1, (1 - step / total_steps) / LINEAR_SHARE)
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
        """Move the average toward the weights. The decay starts low, to forget the initial weights soon."""
        torch._foreach_lerp_(self.averaged, self.live, 1 - min(self.decay, step / (step + 10)))
