"""Non-maximum suppression of rotated boxes, in plain tensor operations.

Shapes: B images, N boxes in order of falling score.
"""

import torch
from torch import Tensor

from frcnn.ops.nms import NO_CUDA_GRAPH, rivals
from frcnn.structures import boxes, rotated


def rival_ious(corners: Tensor, groups: Tensor, valid: Tensor) -> Tensor:
    """Return the IoU `[B, N, N]` of each box with each better box of its group, and 0 for all other pairs.

    `corners` is `[B, N, 4, 2]`, best first. `groups` and `valid` are `[B, N]`.
    """
    is_rival = rivals(groups) & valid[:, :, None] & valid[:, None]
    # Few pairs have upright bounds that touch, and only those can overlap.
    bounds = rotated.bounds(corners)
    is_near = is_rival & (boxes.intersection(bounds, bounds) > 0)
    if torch.compiler.is_exporting():  # one pair is added, as the runtimes handle empty tensors badly
        rank = torch.arange(valid.shape[1], device=valid.device)
        is_near = is_near | (rank + rank[:, None] == 0)
    image, box, rival = pairs = is_near.nonzero(as_tuple=True)
    ious = rotated.paired_iou(corners[image, box], corners[image, rival]) * (box != rival)
    return ious.new_zeros(is_rival.shape).index_put_(pairs, ious)


@torch.library.custom_op("frcnn::greedy_survivors", mutates_args=(), tags=NO_CUDA_GRAPH)
def greedy_survivors(yields_to: Tensor, valid: Tensor) -> Tensor:
    """Return a mask `[B, N]` of the `valid` boxes that greedy NMS keeps.

    `yields_to` `[B, N, N]` says whether a box overlaps a better box too much. A box survives unless it yields
    to a survivor. Applying that rule to all boxes until nothing changes gives the result of the usual loop
    (Zheng et al., 2020), in as many rounds as the longest chain of overlapping boxes has links.
    """
    survives = valid
    while True:
        before, survives = survives, valid & ~(yields_to & survives[:, None]).any(-1)
        if survives.equal(before):
            return survives


@greedy_survivors.register_fake
def _(yields_to: Tensor, valid: Tensor) -> Tensor:
    return torch.empty_like(valid)
