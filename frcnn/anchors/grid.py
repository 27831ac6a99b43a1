"""The one anchor generator: every level's shapes, laid over every cell of that level.

N anchors, ordered by level, then row, then column, then shape, as the dense head orders its outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from frcnn.config.anchors import Anchors
from frcnn.structures.batch import constant


class GridLevel(NamedTuple):
    stride: int
    rows: int
    columns: int
    shapes: int

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.shapes


class AnchorGrid(NamedTuple):
    boxes: Tensor  # [N, 4]
    levels: tuple[GridLevel, ...]

    def spans(self) -> list[slice]:
        """Where each level's anchors lie among the N."""
        spans, start = [], 0
        for level in self.levels:
            spans.append(slice(start, start + level.size))
            start = start + level.size
        return spans

    def over_image(self, image_sizes: Tensor) -> Tensor:
        """`[B, N]`: False for the anchors of cells that lie in a batch's padding."""
        masks = []
        for stride, rows, columns, shapes in self.levels:
            in_y = torch.arange(rows, device=image_sizes.device) * stride < image_sizes[:, :1]
            in_x = torch.arange(columns, device=image_sizes.device) * stride < image_sizes[:, 1:]
            cells = in_y[:, :, None] & in_x[:, None, :]
            masks.append(cells[..., None].expand(-1, -1, -1, shapes).flatten(1))
        return torch.cat(masks, dim=1)

    def locate(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The level, row, column and shape of the anchors at `index`."""
        layout = constant([(*level, level.size) for level in self.levels], index.device, torch.long)
        _, _, columns, shapes, sizes = layout.unbind(1)
        ends = sizes.cumsum(0)
        level = (index[..., None] >= ends).sum(-1)
        within = index - (ends - sizes)[level]
        cell = within // shapes[level]
        return level, cell // columns[level], cell % columns[level], within % shapes[level]


class AnchorGenerator(NamedTuple):
    """Each field has one entry for each level."""

    strides: Sequence[int]
    shapes: Sequence[Sequence[tuple[float, float]]]  # the widths and heights of one cell's anchors
    centres: Sequence[float]  # of the first cell's anchors, along both axes

    @classmethod
    def of(cls, anchors: Anchors) -> Self:
        centres = [anchors.center_offset * base for base in anchors.level_bases()]
        return cls(anchors.strides, anchors.level_shapes(), centres)

    def __call__(self, map_sizes: Sequence[tuple[int, int]], device: torch.device) -> AnchorGrid:
        """The anchors for feature maps of `map_sizes`, one `(rows, columns)` for each level."""
        boxes, levels = [], []
        for stride, shapes, centre, (rows, columns) in zip(
            self.strides, self.shapes, self.centres, map_sizes, strict=True
        ):
            corners = constant([(-w / 2, -h / 2, w / 2, h / 2) for w, h in shapes], device, torch.float32)
            y, x = torch.meshgrid(
                torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij"
            )
            centres = torch.stack([x, y, x, y], dim=-1) * stride + centre
            boxes.append((centres[:, :, None] + corners).flatten(0, 2))
            levels.append(GridLevel(stride, rows, columns, len(shapes)))
        return AnchorGrid(torch.cat(boxes), tuple(levels))


def grid_for_image(anchors: Anchors, height: int, width: int) -> AnchorGrid:
    """The anchors of one unpadded image, without a network."""
    map_sizes = [(-(-height // stride), -(-width // stride)) for stride in anchors.strides]
    return AnchorGenerator.of(anchors)(map_sizes, torch.device("cpu"))
