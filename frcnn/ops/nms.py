"""Non-maximum suppression on padded batches.

This is the only operation whose work depends on tensor values. It is a custom operator whose result has
a fixed shape, so everything around it also runs on fake and `meta` tensors.
"""

import torch
import torchvision
from torch import Tensor


@torch.library.custom_op("frcnn::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    """Which `valid` boxes no better box of the same image and group suppresses.

    `boxes` is `[B, N, 4]`; the other tensors and the result are `[B, N]`. Of equal scores the first wins.
    """
    keep = torch.zeros_like(valid)
    for image in range(boxes.shape[0]):
        index = valid[image].nonzero()[:, 0]
        kept = torchvision.ops.batched_nms(
            boxes[image, index].float(), scores[image, index].float(), groups[image, index], iou_threshold
        )
        keep[image, index[kept]] = True
    return keep


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    return torch.empty_like(valid)
