"""Reading the features under each RoI.

Shapes: B images, R RoIs in each image, P bins on each side of a RoI, C channels, K classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.models.fpn import upsampled
from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import FeatureTable, make_table


class Features(NamedTuple):
    """The feature maps that a RoI head can pool from."""

    pyramid: FeatureTable
    backbone: Mapping[int, Tensor]  # [B, C, h, w] by stride


@dataclass(frozen=True)
class Pooler:
    """RoIAlign on the feature pyramid. It turns RoIs `[B, R, 4]` into features `[B, R, P, P, C]`."""

    strides: Sequence[int]  # the pyramid levels to pool from; each RoI uses the level that suits its size
    size: int = 7  # P
    sampling_ratio: int = 2  # sample points on each side of a bin
    aligned: bool = True  # whether a cell's value lies at the cell's centre

    def __call__(self, features: Features, rois: Tensor) -> Tensor:
        return roi_align(features.pyramid, rois, self.strides, self.size, self.sampling_ratio, self.aligned)


class BackboneClassifier(nn.Linear):
    """A linear classifier on the backbone's last two feature maps, averaged over each RoI.

    Pretrained features tell classes apart from the first step, long before a new pyramid and head do.
    """

    def __init__(self, channels: Mapping[int, int], num_classes: int) -> None:
        strides = sorted(channels)[-2:]
        super().__init__(sum(channels[stride] for stride in strides), num_classes + 1, bias=False)
        self.strides = strides
        nn.init.zeros_(self.weight)

    def logits(self, maps: Mapping[int, Tensor], rois: Tensor) -> Tensor:
        """Return the class logits `[B, R, 1 + K]` of the `rois`."""
        stride, *coarser = self.strides
        same_size = [maps[stride], *(upsampled(maps[each], maps[stride]) for each in coarser)]
        cells = torch.cat([each.permute(0, 2, 3, 1) for each in same_size], -1)
        # The classifier is linear, so it can run before the pooling, which then has only 1 + K channels.
        table = make_table({stride: self(cells).permute(0, 3, 1, 2)})
        return roi_align(table, rois, [stride], bins=1, samples=3, aligned=True).flatten(2)
