"""A batch of B images with their ground truth, as the data loader hands it to a model."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frcnn.structures.padded import PaddedInstances


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] RGB from 0 to 255, each image at the top left
    sizes: Tensor  # [B, 2] height and width without the padding
    seeds: Tensor  # [B] each image's seed for the sampling of anchors and RoIs
    gt: PaddedInstances

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the result of applying `function` to every tensor. The first axis of each is the image."""
        return Batch(function(self.images), function(self.sizes), function(self.seeds), self.gt.map(function))

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`, without making the host wait for the copy."""
        # On Apple's GPU, a copy that does not block can read its source after the source is freed.
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type != "mps"))


def constant(values: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a few numbers as a read-only tensor on `device`. They are uploaded to a GPU only once."""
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
