"""The anchor generator, which places each pyramid level's anchor shapes on every cell of that level.

The N anchors are ordered by level, row, column and shape. The RPN's outputs are in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from frcnn.config.anchors import Anchors
from frcnn.structures.batch import constant


class GridLevel(NamedTuple):
    """One pyramid level: its stride, the size of its feature map, and the number of anchors in a cell."""

    stride: int
    rows: int
    columns: int
    shapes: int

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.shapes


class AnchorGrid(NamedTuple):
    """The anchors of a batch of B images. All images share them."""

    boxes: Tensor  # [N, 4]
    levels: tuple[GridLevel, ...]
    objectness: Tensor | None = None  # [B, N] the RPN's logits, set for the anchor target layer

    def spans(self) -> list[slice]:
        """Return the slice of the N anchors that belongs to each level."""
        spans, start = [], 0
        for level in self.levels:
            spans.append(slice(start, start + level.size))
            start = start + level.size
        return spans

    def over_image(self, image_sizes: Tensor) -> Tensor:
        """Return a mask `[B, N]` of the anchors whose cell lies over the image, and not over its padding."""
        masks = []
        for stride, rows, columns, shapes in self.levels:
            in_y = torch.arange(0, rows * stride, stride, device=image_sizes.device) < image_sizes[:, :1]
            in_x = torch.arange(0, columns * stride, stride, device=image_sizes.device) < image_sizes[:, 1:]
            in_x = in_x[..., None].expand(-1, -1, shapes).flatten(1)
            masks.append((in_y[:, :, None] & in_x[:, None, :]).flatten(1))
        return torch.cat(masks, dim=1)

    def level_of(self, index: Tensor) -> Tensor:
        """Return the level of the anchors at `index`."""
        return sum(((index >= span.start).long() for span in self.spans()[1:]), torch.zeros_like(index))

    def locate(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the level, row, column and shape of the anchors at `index`."""
        layout = constant([(*level, level.size) for level in self.levels], index.device, torch.long)
        _, _, columns, shapes, sizes = layout.unbind(1)
        ends = sizes.cumsum(0)
        level = (index[..., None] >= ends).sum(-1)
        within = index - (ends - sizes)[level]
        cell = within // shapes[level]
        return level, cell // columns[level], cell % columns[level], within % shapes[level]


class AnchorGenerator(NamedTuple):
    """Makes the anchors for feature maps of any size. Each field has one entry for each pyramid level."""

    strides: Sequence[int]
    shapes: Sequence[Sequence[tuple[float, float]]]  # the widths and heights of one cell's anchors
    centres: Sequence[float]  # the x and y of the centre of the first cell's anchors

    @classmethod
    def of(cls, anchors: Anchors) -> Self:
        """Return the generator that the config's `anchors` section describes."""
        centres = [anchors.center_offset * base for base in anchors.level_bases()]
        return cls(anchors.strides, anchors.level_shapes(), centres)

    def __call__(self, map_sizes: Sequence[tuple[int, int]], device: torch.device) -> AnchorGrid:
        """Return the anchors for feature maps of `map_sizes`, which has `rows, columns` for each level."""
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
    """Return the anchors of one unpadded image, without running a network."""
    map_sizes = [(-(-height // stride), -(-width // stride)) for stride in anchors.strides]
    return AnchorGenerator.of(anchors)(map_sizes, torch.device("cpu"))
