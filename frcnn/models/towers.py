"""RetinaNet's head: one tower of convolutions predicts the classes, and another predicts the boxes.

Shapes: B images, N anchors, K classes.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from frcnn.anchors.grid import AnchorGrid
from frcnn.structures.batch import constant


class Towers(nn.Module):
    """One head for all pyramid levels. A level with fewer anchor shapes uses only the first outputs."""

    def __init__(
        self,
        channels: int,
        depth: int,
        shapes: int,
        num_classes: int,
        prior: float,
        delta_weights: Sequence[float],
    ) -> None:
        """Every score starts at `prior`. The last layer predicts the deltas times `delta_weights`."""
        super().__init__()
        self.num_classes, self.delta_weights = num_classes, delta_weights
        self.class_tower, self.box_tower = _tower(channels, depth), _tower(channels, depth)
        self.classify = _output(channels, shapes * num_classes, bias=math.log(prior / (1 - prior)))
        self.regress = _output(channels, shapes * 4, bias=0)

    def forward(self, maps: Mapping[int, Tensor], grid: AnchorGrid) -> tuple[Tensor, Tensor]:
        """Return the logits `[B, N, K]` and the unweighted deltas `[B, N, 4]` of every anchor."""

        def run(tower: nn.Module, output: nn.Module, values: int) -> Tensor:
            levels = []
            for level in grid.levels:
                cells = output(tower(maps[level.stride])).permute(0, 2, 3, 1).unflatten(-1, (-1, values))
                levels.append(cells[..., : level.shapes, :].flatten(1, 3))
            return torch.cat(levels, dim=1)

        deltas = run(self.box_tower, self.regress, 4)
        return (
            run(self.class_tower, self.classify, self.num_classes),
            deltas / constant(self.delta_weights, deltas.device, torch.float32),
        )


def _tower(channels: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(depth):
        conv = nn.Conv2d(channels, channels, 3, padding=1)
        # This scales with the channels. With the paper's fixed 0.01, a narrow tower outputs almost zero.
        nn.init.kaiming_uniform_(conv.weight, a=1)
        nn.init.zeros_(conv.get_parameter("bias"))
        layers += [conv, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _output(channels: int, outputs: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(channels, outputs, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.get_parameter("bias"), bias)
    return conv
