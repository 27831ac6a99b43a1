"""The trunks of the RoI head. A trunk maps each pooled RoI of `[R, P, P, C]` to one vector."""

from typing import Any

import torch
from torch import Tensor, nn


def mlp(inputs: int, width: int, dropout: float = 0, norm: bool = False) -> nn.Sequential:
    """Return two fully connected layers of `width` units, with ReLU and optionally LayerNorm."""

    def layer(inputs: int) -> list[nn.Module]:
        norms = [nn.LayerNorm(width)] if norm else []
        return [nn.Linear(inputs, width), *norms, nn.ReLU(inplace=True), nn.Dropout(dropout)]

    return nn.Sequential(nn.Flatten(), *layer(inputs), *layer(width))


def vgg_classifier(vgg: Any) -> nn.Sequential:
    """Return VGG's fc6 and fc7 as linear layers for channels-last RoIs. timm stores them as convolutions."""
    fc6, fc7 = vgg.pre_logits.fc1, vgg.pre_logits.fc2
    trunk = mlp(fc6.weight[0].numel(), fc7.out_channels, dropout=0.5)
    with torch.no_grad():
        for linear, conv in zip((m for m in trunk if isinstance(m, nn.Linear)), (fc6, fc7), strict=True):
            linear.weight.copy_(conv.weight.permute(0, 2, 3, 1).flatten(1))
            linear.bias.copy_(conv.bias)
    return trunk


class Conv5(nn.Module):
    """Runs a ResNet's last stage on each RoI, and averages the result over the RoI."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, pooled: Tensor) -> Tensor:
        return self.stage(pooled.permute(0, 3, 1, 2)).mean(dim=(2, 3))
