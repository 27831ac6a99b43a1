"""Non-maximum suppression on padded batches.

This is the only operation whose work depends on tensor values. It is a custom operator whose result has
a fixed shape, so everything around it also runs on fake and `meta` tensors.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from frcnn.ops.sweep_nms import sweep_nms

BOXES_PER_CALL = 1 << 15  # the CUDA kernel keeps one bit for each pair: 128 MiB at this many
MAX_SORTED = 1 << 14  # the most boxes in one group that the Triton kernels take
ALL = 1 << 30  # as the value of `needed`, this keeps every survivor
# A CUDA graph cannot hold an operator that may make the host wait, so PyTorch must split the graph there.
NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)
log = logging.getLogger(__name__)


@torch.library.custom_op("frcnn::nms", mutates_args=(), tags=NO_CUDA_GRAPH)
def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float, needed: int = ALL
) -> Tensor:
    """Return a mask of the `valid` boxes that no better box of the same image and group suppresses.

    `boxes` is `[B, N, 4]`; the other tensors and the result are `[B, N]`. Among equal scores, the first
    box wins. Only an exported graph uses `needed`: it stops when an image has that many survivors.
    """
    # A CPU gets one group per call, as the work is quadratic. A GPU gets many, as each call makes a wait.
    return suppress(boxes, scores, groups, valid, iou_threshold, BOXES_PER_CALL if boxes.is_cuda else 0)


@nms.register_fake
def _(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float, needed: int = ALL
) -> Tensor:
    return torch.empty_like(valid)


@torch.library.custom_op("frcnn::sorted_nms", mutates_args=(), tags=NO_CUDA_GRAPH)
def sorted_nms(boxes: Tensor, valid: Tensor, counts: list[int], iou_threshold: float) -> Tensor:
    """Return the result of `nms` without making the host wait for the GPU.

    The groups lie one after another and have `counts` boxes. Each group is sorted by falling score.
    """
    longest = 1 << (max(counts) - 1).bit_length()
    kernels = _kernels(boxes.device, longest) if longest <= MAX_SORTED else None
    return (kernels or _plain_sorted_nms)(boxes, valid, counts, iou_threshold)


@sorted_nms.register_fake
def _(boxes: Tensor, valid: Tensor, counts: list[int], iou_threshold: float) -> Tensor:
    return torch.empty_like(valid)


def rivals(groups: Tensor) -> Tensor:
    """Return a mask `[B, N, N]` of each box's better boxes in its group. `groups` `[B, N]` is best first."""
    rank = torch.arange(groups.shape[1], device=groups.device)
    return (groups[:, :, None] == groups[:, None]) & (rank < rank[:, None])


def _plain_sorted_nms(boxes: Tensor, valid: Tensor, counts: list[int], iou_threshold: float) -> Tensor:
    groups = torch.cat([valid.new_full((count,), i, dtype=torch.long) for i, count in enumerate(counts)])
    scores = -torch.arange(len(groups), device=valid.device)
    return suppress(
        boxes, scores.expand_as(valid), groups.expand_as(valid), valid, iou_threshold, BOXES_PER_CALL
    )


@cache
def _kernels(device: torch.device, longest: int) -> Callable[..., Tensor] | None:
    """Return the Triton NMS for groups of up to `longest` boxes, or None if it fails a test on `device`."""
    counts = [longest, 1]
    corners = torch.randint(32, (2, sum(counts), 4), generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([corners[..., :2], corners[..., :2] + corners[..., 2:] + 1], dim=-1).float()
    valid = corners[..., 0] > 2
    try:
        from frcnn.ops import nms_kernels

        keep = nms_kernels.sorted_nms(boxes.to(device), valid.to(device), counts, 0.6001)
        if not keep.cpu().equal(_plain_sorted_nms(boxes, valid, counts, 0.6001)):
            raise RuntimeError("its result differs from torchvision's")
    except Exception as error:  # Triton needs Linux, a C compiler and a recent GPU
        log.debug("The Triton NMS cannot run here (%.200s). Using torchvision's slower NMS.", error)
        return None
    return nms_kernels.sorted_nms


def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float, boxes_per_call: int
) -> Tensor:
    """Return the result of `nms`. Each kernel call gets as many whole groups as fit in `boxes_per_call`."""
    index = valid.flatten().nonzero()[:, 0]
    keys, order = (index // valid.shape[1] * (1 << 32) + groups.flatten()[index]).sort(stable=True)
    _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    index = index[order]
    boxes, scores = boxes.flatten(0, 1)[index].float(), scores.flatten()[index].float()

    keep = torch.zeros(valid.numel(), dtype=torch.bool, device=valid.device)
    for span, count in _calls(counts.tolist(), boxes_per_call):
        apart = boxes[span] if count == 1 else _moved_apart(boxes[span], group[span], count)
        keep.index_fill_(0, index[span][sweep_nms(apart, scores[span], iou_threshold)], True)
    return keep.view(valid.shape)


def _calls(counts: list[int], boxes_per_call: int) -> Iterator[tuple[slice, int]]:
    """Yield the slice of boxes for each kernel call, and the number of groups in that slice."""
    starts, first = list(accumulate(counts, initial=0)), 0
    for end in range(1, len(starts)):
        if end == len(counts) or starts[end + 1] - starts[first] > boxes_per_call:
            yield slice(starts[first], starts[end]), end - first
            first = end


def _moved_apart(boxes: Tensor, group: Tensor, count: int) -> Tensor:
    """Return the boxes shifted so that different groups cannot overlap.

    The groups are laid out in a square, because the offsets along one line would be too large for float32.
    """
    side, cell = int(count**0.5) + 1, group - group[:1]
    corners = torch.stack([cell % side, cell // side], dim=1).repeat(1, 2)
    return boxes + corners * (boxes.max() - boxes.min() + 1).ceil()
