"""The objects in a batch of images, as tensors of fixed shape. `instances.py` has the same for one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures.instances import Instances

OptionalTensor: TypeAlias = Tensor | Any  # None where the field does not apply, as with `OptionalArray`


@dataclass(frozen=True, kw_only=True, eq=False)
class PaddedInstances:
    """The labelled or detected objects in B images, padded to N objects in each.

    Ground truth has N of at least 1, so that an index into it exists even when the batch has no object.
    Final detections are in order of falling score. To add a kind of output, add an optional field here with
    the name that it has in `Instances`.
    """

    boxes: Tensor  # [B, N, 4] x1, y1, x2, y2 in the pixels of the network's input
    labels: Tensor  # [B, N] class indices from 0
    valid: Tensor  # [B, N] False in the padding
    scores: OptionalTensor = None  # [B, N] of detections
    corners: OptionalTensor = None  # [B, N, 4, 2] rotated boxes; `boxes` then holds their upright bounds
    box_masks: OptionalTensor = None  # [B, N, M, M] each mask, stretched over its box
    has_mask: OptionalTensor = None  # [B, N] of ground truth
    ignore_boxes: OptionalTensor = None  # [B, I, 4] of ground truth; padded with empty boxes

    @classmethod
    def ground_truth(cls, boxes: Tensor, labels: Tensor) -> "PaddedInstances":
        """Return ground truth that has no padding and no ignored regions."""
        valid = torch.ones_like(labels, dtype=torch.bool)
        return cls(boxes=boxes, labels=labels, valid=valid, ignore_boxes=boxes.new_zeros(len(boxes), 0, 4))

    @classmethod
    def stack(cls, images: Sequence[Instances]) -> "PaddedInstances":
        """Return the objects of several images as one batch, padded to the image that has the most."""
        names = [each.name for each in fields(cls) if getattr(images[0], each.name, None) is not None]
        columns = {name: [getattr(image, name) for image in images] for name in names}
        columns["valid"] = [np.ones(len(image), bool) for image in images]
        return cls(**{name: _stack(rows, int(name != "ignore_boxes")) for name, rows in columns.items()})

    @classmethod
    def for_each_class(cls, boxes: Tensor, scores: Tensor, valid: Tensor) -> "PaddedInstances":
        """Return one detection for each of R regions and K classes, in no order.

        Args:
            boxes: `[B, R, K, 4]`.
            scores: `[B, R, K]`.
            valid: `[B, R]`, False for the regions that are padding.
        """
        labels = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)
        by_class = cls(boxes=boxes, scores=scores, labels=labels, valid=valid[..., None].expand_as(scores))
        return by_class.map(lambda tensor: tensor.flatten(1, 2))

    def unstack(self) -> list[Instances]:
        """Return the objects of each image as arrays on the host, without the padding."""
        columns = {name: tensor.cpu().numpy() for name, tensor in self._columns().items()}
        valid = columns.pop("valid")
        return [
            Instances(**{name: column[image, kept] for name, column in columns.items()})
            for image, kept in enumerate(valid)
        ]

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are present, by name."""
        return {name: getattr(self, name) for name in _FIELD_NAMES if getattr(self, name) is not None}

    def replace(self, **changes: Any) -> "PaddedInstances":
        """Return a copy with new values for the given fields."""
        return replace(self, **changes)

    def map(self, function: Callable[[Tensor], Tensor]) -> "PaddedInstances":
        """Return the result of applying `function` to every field, as in `gt.map(Tensor.cpu)`."""
        return PaddedInstances(**{name: function(tensor) for name, tensor in self.tensors().items()})

    def pin_memory(self) -> "PaddedInstances":
        """Return a copy in page-locked memory. PyTorch's `DataLoader` calls this method by its name."""
        return self.map(lambda tensor: tensor.pin_memory())

    def take(self, index: Tensor, valid: Tensor | None = None) -> "PaddedInstances":
        """Return the objects at `index` `[B, K]` of each image. `valid` `[B, K]` replaces their own mask."""
        columns = {name: each for name, each in self._columns().items() if name != "valid" or valid is None}
        taken = {name: _gather(tensor, index) for name, tensor in columns.items()}
        return self.replace(**{"valid": valid} | taken)

    def padded_to(self, objects: int, ignored_regions: int = 0) -> "PaddedInstances":
        """Return the same objects with more padding, so that N and I are at least the given numbers."""

        def pad(tensor: Tensor, length: int) -> Tensor:
            missing = length - tensor.shape[1]
            return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, missing)) if missing > 0 else tensor

        return PaddedInstances(
            **{
                name: pad(tensor, ignored_regions if name == "ignore_boxes" else objects)
                for name, tensor in self.tensors().items()
            }
        )

    def _columns(self) -> dict[str, Tensor]:
        """Return the fields that have one row for each object."""
        return {name: tensor for name, tensor in self.tensors().items() if name != "ignore_boxes"}


_FIELD_NAMES = tuple(each.name for each in fields(PaddedInstances))
torch.export.register_dataclass(PaddedInstances)  # lets PyTorch's `tree_map` reach the tensors inside


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    """Return the rows `index` `[B, K]` of `tensor` `[B, N, ...]`."""
    for size in tensor.shape[2:]:
        index = index[..., None].expand(*index.shape, size)
    return tensor.gather(1, index)


def _stack(arrays: Sequence[np.ndarray], min_length: int) -> Tensor:
    """Return the arrays as one tensor, each padded with zeros to the same length. Floats become float32."""
    length = max(min_length, *map(len, arrays))
    dtype = np.float32 if arrays[0].dtype.kind == "f" else arrays[0].dtype
    padded = np.zeros((len(arrays), length, *arrays[0].shape[1:]), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)
