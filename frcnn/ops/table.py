"""The feature pyramid of a batch as one table with a row for each cell, so one gather reads all levels."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.ops.gather import RowTable
from frcnn.structures.batch import constant


class TableLevel(NamedTuple):
    """One level's place in the table. Its cell `image, y, x` is at `start + (image*rows + y)*columns + x`."""

    start: int
    rows: int
    columns: int


class FeatureTable(NamedTuple):
    """The cells of all levels and images, and where each level lies among them."""

    cells: RowTable  # [cells, C]
    levels: dict[int, TableLevel]  # by stride

    def layout(self, strides: Sequence[int], level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return where a feature map starts in the table, and the numbers of its rows and columns.

        `level` `[B, K]` chooses K maps of each image, as indices into `strides`. Each result is `[B, K]`.
        """
        known = constant([self.levels[stride] for stride in strides], level.device, torch.long)
        start, rows, columns = known[level].unbind(-1)
        image = torch.arange(level.shape[0], device=level.device)[:, None]
        return start + image * rows * columns, rows, columns


def make_table(maps: Mapping[int, Tensor]) -> FeatureTable:
    """Return the table of `maps`, which are `[B, C, H, W]` by stride. Channels-last maps are fastest."""
    blocks = [feature.permute(0, 2, 3, 1).flatten(0, 2) for feature in maps.values()]
    starts = accumulate((block.shape[0] for block in blocks), initial=0)
    levels = {
        stride: TableLevel(start, feature.shape[2], feature.shape[3])
        for (stride, feature), start in zip(maps.items(), starts, strict=False)
    }
    return FeatureTable(RowTable(torch.cat(blocks)), levels)
