"""Which object each candidate box belongs to.

B images, G objects, N candidates (anchors or proposals). The G × N IoU matrix is never whole in memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

# Pairs compared at once: few enough for a CPU's cache, and enough to keep a GPU busy.
CPU_PAIRS, GPU_PAIRS = 1 << 20, 1 << 24
# Anchors of one shape that contain an object have the same IoU but for rounding, and count as tied.
TIE = 1 - 1e-4


class Match(NamedTuple):
    object_index: Tensor  # [B, N] the object that a positive candidate regresses to
    positive: Tensor  # [B, N]
    negative: Tensor  # [B, N]
    iou: Tensor  # [B, N] each candidate's highest IoU with an object
    best_iou: Tensor  # [B, G] each object's IoU with its best usable candidate


def match(
    candidates: Tensor,
    usable: Tensor,
    gt: PaddedInstances,
    *,
    positive_iou: float,
    negative_iou: float,
    ignore_overlap: float,
    allow_low_quality_matches: bool,
) -> Match:
    """Label `candidates`, `[B, N, 4]` or shared `[N, 4]`. Those not `usable` `[B, N]` get no label.

    With `allow_low_quality_matches`, an object claims its best candidates, which then regress to it even
    where they overlap another object more. Of two claims on a candidate, the one with the higher IoU wins.
    """
    top_iou = claim_iou = torch.zeros(usable.shape, device=usable.device)
    top_object = claim_object = torch.zeros(usable.shape, device=usable.device, dtype=torch.long)
    gt_boxes = gt.boxes * gt.valid[..., None]  # an empty box overlaps nothing
    weight = usable[:, None].float()
    # Filled in place: small results kept between the large temporaries would fragment the heap.
    best_iou = torch.zeros_like(gt_boxes[..., 0])
    for span in chunks(gt_boxes, usable):
        ious = boxes.iou(gt_boxes[:, span], candidates).mul_(weight)  # [B, chunk, N]
        best = best_iou[:, span].copy_(ious.amax(dim=2))
        top_iou, top_object = _keep_better(top_iou, top_object, ious, span.start)
        if allow_low_quality_matches:
            claims = ious.masked_fill_(ious < best[..., None] * TIE, 0)
            claim_iou, claim_object = _keep_better(claim_iou, claim_object, claims, span.start)

    claimed = claim_iou > 0
    positive = claimed | ((top_iou >= positive_iou) & (top_iou > 0))
    ignored = in_ignored_region(candidates, usable, gt, ignore_overlap)
    negative = usable & ~positive & ~ignored & (top_iou < negative_iou)
    return Match(torch.where(claimed, claim_object, top_object), positive, negative, top_iou, best_iou)


def in_ignored_region(candidates: Tensor, usable: Tensor, gt: PaddedInstances, share: float) -> Tensor:
    """`[B, N]`: whether more than `share` of a candidate lies in one crowd or difficult object."""
    ignored = torch.zeros_like(usable)
    for span in chunks(gt.ignore_boxes, usable):
        covered = boxes.intersection(gt.ignore_boxes[:, span], candidates).amax(dim=1)
        ignored |= covered > share * boxes.area(candidates)
    return ignored


def objects_of(object_index: Tensor, chosen: Tensor, gt: PaddedInstances) -> Tensor:
    """`[B, G]`: the objects that any of the `chosen` candidates `[B, N]` belongs to."""
    spare = gt.valid.shape[1]  # a column for the rest, so that plain writes will do and no atomic additions
    marks = gt.valid.new_zeros(len(chosen), spare + 1)
    return marks.scatter(1, torch.where(chosen, object_index, spare), True)[:, :spare]


def chunks(gt_boxes: Tensor, usable: Tensor) -> Iterator[slice]:
    """Runs of objects, few enough to compare with every candidate at once."""
    size = max(1, (GPU_PAIRS if usable.is_cuda else CPU_PAIRS) // usable.numel())
    for first in range(0, gt_boxes.shape[1], size):
        yield slice(first, first + size)


def _keep_better(best: Tensor, best_object: Tensor, ious: Tensor, first: int) -> tuple[Tensor, Tensor]:
    chunk_best, chunk_object = ious.max(dim=1)
    return torch.maximum(best, chunk_best), torch.where(chunk_best > best, chunk_object + first, best_object)
