"""Mask R-CNN's branch (He et al., 2017), which predicts a small mask inside each box.

Shapes: B images, R RoIs in each image, K classes, M cells on each side of a predicted mask, T cells on each
side of an object's labelled mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.models.branch import RoIBranch
from frcnn.models.losses import average
from frcnn.models.pooling import Features, Pooler
from frcnn.structures.boxes import TINY
from frcnn.structures.padded import PaddedInstances

NORM_GROUPS = 8


class MaskBranch(RoIBranch):
    """Pools each RoI, runs a few convolutions on it, and doubles its resolution.

    Args:
        pooler: Pools M / 2 bins on each side of a RoI.
        in_channels: The number of channels of the pyramid's maps.
        num_masks: K for a mask of each class, or 1 for a mask that all classes share.
        depth, channels, norm, samples, loss_weight: The config's `mask_head` section describes these.
    """

    def __init__(
        self,
        pooler: Pooler,
        in_channels: int,
        num_masks: int,
        *,
        depth: int,
        channels: int,
        norm: bool,
        samples: int | None,
        loss_weight: float,
    ) -> None:
        super().__init__()
        self.pooler, self.max_rois, self.loss_weight = pooler, samples, loss_weight
        self.trunk = nn.Sequential()
        for inputs in (in_channels, *[channels] * (depth - 1)):
            self.trunk.append(nn.Conv2d(inputs, channels, 3, padding=1))
            self.trunk.append(
                nn.GroupNorm(math.gcd(NORM_GROUPS, channels), channels) if norm else nn.Identity()
            )
            self.trunk.append(nn.ReLU(inplace=True))
        # The paper's 2×2 deconvolution of stride 2 is a linear layer that makes four cells from one.
        self.upsample = nn.Linear(channels, 4 * channels, bias=False)
        self.upsample_bias = nn.Parameter(torch.zeros(channels))
        self.classify = nn.Linear(channels, num_masks)
        for layer in (*self.trunk[::3], self.upsample):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, features: Features, rois: Tensor, labels: Tensor) -> Tensor:
        """Return the logits `[B, R, M, M]` of each RoI's mask for its class in `labels` `[B, R]`."""
        pooled = self.pooler(features, rois).flatten(0, 1)
        bins = self.trunk(pooled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        cells = self.upsample(bins).unflatten(-1, (4, -1))
        cells = (cells + self.upsample_bias.to(cells.dtype)).relu_().flatten(1, 3)
        # Only one class's mask is ever used, so the other K - 1 masks are not computed.
        row = labels.flatten().clamp(max=self.classify.out_features - 1)
        weight, bias = F.embedding(row, self.classify.weight), F.embedding(row, self.classify.bias[:, None])
        logits = (cells @ weight[..., None])[..., 0].float() + bias
        size = self.pooler.size
        return logits.view(-1, size, size, 2, 2).transpose(2, 3).reshape(*labels.shape, 2 * size, 2 * size)

    def losses(self, features: Features, rois: Tensor, objects: PaddedInstances) -> dict[str, Tensor]:
        """Return the mean binary cross-entropy over the cells of the RoIs whose object has a mask."""
        logits = self(features, rois, objects.labels)
        targets = mask_targets(objects, rois if self.pooler.aligned else rois + 0.5, logits.shape[-1])
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((2, 3))
        return {"roi_mask": self.loss_weight * average(losses, objects.valid)}

    def learns_from(self, gt: PaddedInstances) -> Tensor:
        return gt.has_mask

    def predict(self, features: Features, detections: PaddedInstances) -> PaddedInstances:
        return detections.replace(box_masks=self(features, detections.boxes, detections.labels).sigmoid())


def mask_targets(objects: PaddedInstances, rois: Tensor, size: int) -> Tensor:
    """Return the share `[B, R, M, M]` of each cell of a RoI that the RoI's object covers.

    An object's mask is stored as T × T cells over its own box, so the work does not depend on the
    image's size. Cropping and resizing it is one matrix product along each axis.

    Args:
        objects: `[B, R]`, the object of each RoI.
        rois: `[B, R, 4]`.
        size: M.
    """
    cells = objects.box_masks.shape[-1]
    corner, sides = objects.boxes[..., None, :2], objects.boxes[..., 2:] - objects.boxes[..., :2]
    low, high = (
        (rois.unflatten(-1, (2, 2)) - corner) * (cells / sides.clamp(min=TINY))[..., None, :]
    ).unbind(-2)
    along_x, along_y = _resampling(low, high, size, cells).unbind(-3)
    with torch.autocast(rois.device.type, enabled=False):
        return (along_y @ objects.box_masks.float() @ along_x.mT / 255).clamp(0, 1)


def _resampling(low: Tensor, high: Tensor, size: int, cells: int) -> Tensor:
    """Return the share `[..., M, T]` of each of M equal steps from `low` to `high` that lies in each cell."""
    step = ((high - low) / size).clamp(min=TINY)[..., None, None]
    starts = low[..., None, None] + step * torch.arange(size, device=low.device)[:, None]
    edges = torch.arange(cells, device=low.device)
    return (torch.minimum(starts + step, edges + 1) - torch.maximum(starts, edges)).clamp(min=0) / step
