"""The RPN's network, which predicts an objectness logit and four deltas for each anchor.

Shapes: B images, N anchors, S sampled anchors, A shapes per cell, C channels.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.anchors.grid import AnchorGrid
from frcnn.ops.table import FeatureTable
from frcnn.structures.batch import constant
from frcnn.structures.boxes import take


class RpnHead(nn.Module):
    """One head for all pyramid levels. A level with fewer than A shapes uses only the first outputs."""

    def __init__(
        self, in_channels: int, channels: int, shapes: int, prior: float, delta_weights: Sequence[float]
    ) -> None:
        """Every score starts at `prior`. The last layer predicts the deltas times `delta_weights`."""
        super().__init__()
        self.delta_weights = delta_weights
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.predict = nn.Linear(channels, shapes * 5)  # a 1×1 convolution, as the features are channels-last
        nn.init.normal_(self.conv.weight, std=0.01)
        nn.init.normal_(self.predict.weight, std=0.01)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
        nn.init.constant_(self.predict.bias[::5], math.log(prior / (1 - prior)))

    def forward(self, maps: Mapping[int, Tensor], grid: AnchorGrid) -> tuple[Tensor, Tensor]:
        """Return the logits `[B, N]` and the unweighted deltas `[B, N, 4]` of every anchor."""
        levels = []
        for level in grid.levels:
            hidden = self.conv(maps[level.stride]).relu_().permute(0, 2, 3, 1)
            levels.append(self.predict(hidden).unflatten(-1, (-1, 5))[..., : level.shapes, :].flatten(1, 3))
        return self._split(torch.cat(levels, dim=1))

    def at(self, table: FeatureTable, grid: AnchorGrid, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values of `forward` at the anchors `index` `[B, S]`, from the 3×3 patches under them.

        The loss reads a few hundred of about 100,000 anchors. Differentiating this method instead of
        `forward` therefore gives the same gradients for a small part of the work.
        """
        if not torch.compiler.is_compiling():
            torch.clear_autocast_cache()  # older PyTorch would reuse weights cast without a gradient
        level, row, column, shape = grid.locate(index)
        layout = table.layout([level.stride for level in grid.levels], level)
        first, rows, columns = (value[..., None] for value in layout)
        tap = torch.arange(9, device=index.device)
        y, x = row[..., None] + tap // 3 - 1, column[..., None] + tap % 3 - 1
        inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)  # the rest is the convolution's padding
        cells = first + (y * columns + x) * inside
        patches = table.cells.weighted_sum(cells[..., None], inside[..., None])  # [B, S, 9, C]

        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches.flatten(2), kernel, self.conv.bias).relu()
        every_shape = self.predict(hidden).view(index.shape[0], -1, 5)  # [B, S * A, 5]
        own_shape = (
            torch.arange(index.shape[1], device=index.device) * (self.predict.out_features // 5) + shape
        )
        return self._split(take(every_shape, own_shape))

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., 0], outputs[..., 1:] / constant(self.delta_weights, outputs.device, torch.float32)
