"""The padded records that pass between the data, the stages and the models.

B images, G objects in the fullest image, D detections. `valid` is False in the padding.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class GroundTruth(NamedTuple):
    """G is at least 1, so that an index into it exists even when the batch has no object."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G] class indices from 0
    valid: Tensor  # [B, G]
    ignore_boxes: Tensor  # [B, I, 4] regions that are neither object nor background; padded with empty boxes


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] RGB from 0 to 255, each image at the top left
    sizes: Tensor  # [B, 2] height and width without the padding
    seeds: Tensor  # [B] each image's seed for the sampling of anchors and RoIs
    gt: GroundTruth

    def to(self, device: torch.device) -> Self:
        """On Apple's GPU, a copy that does not block can read its source after that is freed."""
        images, sizes, seeds, *gt = (
            tensor.to(device, non_blocking=device.type != "mps")
            for tensor in (self.images, self.sizes, self.seeds, *self.gt)
        )
        return self._replace(images=images, sizes=sizes, seeds=seeds, gt=GroundTruth(*gt))


class Detections(NamedTuple):
    """In order of falling score."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D]
    valid: Tensor  # [B, D]

    @classmethod
    def for_each_class(cls, boxes: Tensor, scores: Tensor, valid: Tensor) -> Self:
        """Unordered candidates, from `boxes` `[B, R, K, 4]`, `scores` `[B, R, K]` and `valid` `[B, R]`."""
        labels = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)
        columns = (boxes, scores, labels, valid[..., None].expand_as(scores))
        return cls(*(column.flatten(1, 2) for column in columns))


def constant(values: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A few numbers on the device, to be read only. A GPU gets them once: a CUDA graph can hold no upload."""
    tensor = torch.tensor(values, dtype=dtype)
    if device.type != "cuda" or torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return tensor.to(device, non_blocking=device.type != "mps")  # as in `Batch.to`
    return _uploaded(tuple(tensor.flatten().tolist()), tensor.shape, device, dtype)


@cache
def _uploaded(
    values: tuple[float, ...], shape: torch.Size, device: torch.device, dtype: torch.dtype
) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype).view(shape).to(device, non_blocking=True)
