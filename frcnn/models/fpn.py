"""The feature pyramid (Lin et al., 2017). Only the levels that are asked for are computed."""

import math
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.utils.errors import UserError


class FeaturePyramid(nn.Module):
    def __init__(
        self,
        in_channels: Mapping[int, int],
        strides: Collection[int],
        channels: int,
        top: str,
    ) -> None:
        """`in_channels` has the backbone's channels at each stride. `strides` lists the levels to output.

        A level that is coarser than the backbone's last map is subsampled from the level below it. With
        `top="conv"`, it is made by a strided convolution instead.
        """
        super().__init__()
        self.strides = sorted(strides)
        self.top = max(in_channels)
        possible = [*in_channels, *(self.top * 2**i for i in range(1, 5))]
        if impossible := [stride for stride in self.strides if stride not in possible]:
            raise UserError(
                f"The pyramid of this backbone has no level at strides {impossible}. "
                f"Choose anchors.strides and roi_head.strides from {possible}."
            )
        self.above = nn.ModuleDict()
        if top == "conv":
            for stride in (s for s in possible if self.top < s <= self.strides[-1]):
                conv = nn.Conv2d(channels if self.above else in_channels[self.top], channels, 3, 2, padding=1)
                self.above[str(stride)] = nn.Sequential(nn.ReLU(), conv) if self.above else conv
        sources = sorted({min(stride, self.top) for stride in self.strides if str(stride) not in self.above})
        finest = min(sources, default=math.inf)
        self.lateral = nn.ModuleDict(
            {str(s): nn.Conv2d(width, channels, 1) for s, width in in_channels.items() if s >= finest}
        )
        self.output = nn.ModuleDict({str(s): nn.Conv2d(channels, channels, 3, padding=1) for s in sources})
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.kaiming_uniform_(parameter, a=1)
            else:
                nn.init.zeros_(parameter)

    def forward(self, maps: Mapping[int, Tensor]) -> dict[int, Tensor]:
        levels: dict[int, Tensor] = {}
        merged = None
        for key in reversed(list(self.lateral)):
            lateral = self.lateral[key](maps[int(key)])
            merged = lateral if merged is None else lateral + upsampled(merged, lateral)
            if key in self.output:
                levels[int(key)] = self.output[key](merged)
        below = maps[self.top]
        for key, conv in self.above.items():
            below = levels[int(key)] = conv(below)
        for stride in self.strides:
            if stride not in levels:
                step = stride // self.top
                levels[stride] = levels[self.top][:, :, ::step, ::step]
        return {stride: levels[stride] for stride in self.strides}


class OneLevel(nn.Module):
    """Replaces the pyramid in a single-scale model. It returns the backbone's own map at one stride."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, maps: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {self.stride: maps[self.stride]}


def upsampled(coarse: Tensor, like: Tensor) -> Tensor:
    """Return the maps `[B, C, h, w]` at the size of `like`. Each new cell copies the nearest old one."""
    if torch.compiler.is_exporting():  # ONNX's Resize would need the pyramid channels-first, which is slow
        cells = coarse.permute(0, 2, 3, 1)
        for axis in (2, 1):
            old, new = coarse.shape[axis + 1], like.shape[axis + 1]
            cells = cells.index_select(axis, ((torch.arange(new) * old + 0.5) / new).long())
        return cells.permute(0, 3, 1, 2)
    with torch.autocast("cuda", enabled=False):  # autocast would convert this plain copy to float32
        return F.interpolate(coarse, like.shape[2:])
