"""A batch's feature pyramid as one table of cells, in which a level is only an offset in the row index."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.structures.batch import constant


class TableLevel(NamedTuple):
    """Cell `(image, y, x)` of the level is row `start + (image * rows + y) * columns + x`."""

    start: int
    rows: int
    columns: int


class FeatureTable(NamedTuple):
    cells: Tensor  # [cells, C]
    levels: dict[int, TableLevel]  # by stride

    def layout(self, strides: Sequence[int], level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `level` `[B, K]`, an index into `strides`: the image's first row there, and the map's size."""
        known = constant([self.levels[stride] for stride in strides], level.device, torch.long)
        start, rows, columns = known[level].unbind(-1)
        image = torch.arange(level.shape[0], device=level.device)[:, None]
        return start + image * rows * columns, rows, columns


def make_table(maps: Mapping[int, Tensor]) -> FeatureTable:
    """`maps` holds a `[B, C, H, W]` map for each stride, best in channels-last memory."""
    blocks = [feature.permute(0, 2, 3, 1).flatten(0, 2) for feature in maps.values()]
    starts = accumulate((block.shape[0] for block in blocks), initial=0)
    levels = {
        stride: TableLevel(start, feature.shape[2], feature.shape[3])
        for (stride, feature), start in zip(maps.items(), starts, strict=False)
    }
    return FeatureTable(torch.cat(blocks), levels)
