"""The layer that normalises a backbone's feature maps before the pyramid reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CellNorm(nn.Module):
    """LayerNorm over each cell's channels, followed by a fixed scale and shift that standardise each channel.

    A ConvNeXt keeps large constants in a few channels. Unless they are removed, they dominate the other
    channels, and the following layers learn slowly.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("shift", torch.zeros(channels))

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.permute(0, 2, 3, 1)
        return F.layer_norm(cells, self.scale.shape, self.scale, self.shift).permute(0, 3, 1, 2)

    def calibrate(self, cells: Tensor) -> None:
        """Set the scale and shift from `cells` `[cells, C]`, a sample of this layer's uncalibrated output.

        The scale is limited, so that the noise in a nearly constant channel is not amplified.
        """
        deviation, mean = torch.std_mean(cells, dim=0, correction=0)
        self.scale.copy_(1 / (deviation + 0.02).clamp(min=max(0.1, float(deviation.median()) / 2)))
        self.shift.copy_(-mean * self.scale)
