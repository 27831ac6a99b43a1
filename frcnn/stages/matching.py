"""Matching candidate boxes, which are anchors or proposals, to the ground-truth objects.

Shapes: B images, G objects, N candidates. The G × N IoU matrix is computed in chunks to bound the memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

# The pairs of boxes in one chunk: few enough for a CPU's cache, or enough to keep a GPU busy.
CPU_PAIRS, GPU_PAIRS = 1 << 20, 1 << 24
# IoUs within this ratio count as equal. Same-shaped anchors that contain an object differ only by rounding.
TIE = 1 - 1e-4


class Match(NamedTuple):
    """The label of every candidate. A candidate that is neither positive nor negative is ignored."""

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
    overlap: boxes.Overlap,
) -> Match:
    """Label each of the `usable` `[B, N]` candidates as positive or negative, by its IoU with the objects.

    `candidates` is `[B, N, 4]`, or `[N, 4]` if all images share it. `overlap` computes the IoU.

    With `allow_low_quality_matches`, each object also claims its best candidates. A claimed candidate is
    positive for that object, even if it overlaps another object more. The claim with the highest IoU wins.
    """
    top_iou = claim_iou = torch.zeros(usable.shape, device=usable.device)
    top_object = claim_object = torch.zeros(usable.shape, device=usable.device, dtype=torch.long)
    weight, is_padding = usable[:, None].float(), ~gt.valid[..., None]
    # This is filled in place, as small results kept between the large temporaries would fragment the heap.
    best_iou = torch.zeros_like(gt.boxes[..., 0])
    for span in chunks(gt.boxes, usable):
        ious = overlap(gt.boxes[:, span], candidates).mul_(weight)  # [B, chunk, N]
        ious.masked_fill_(is_padding[:, span], 0)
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
    """Return a mask `[B, N]` of the candidates with more than `share` of their area in an ignored region."""
    ignored = torch.zeros_like(usable)
    for span in chunks(gt.ignore_boxes, usable):
        covered = boxes.intersection(gt.ignore_boxes[:, span], candidates).amax(dim=1)
        ignored |= covered > share * boxes.area(candidates)
    return ignored


def objects_of(object_index: Tensor, chosen: Tensor, gt: PaddedInstances) -> Tensor:
    """Return a mask `[B, G]` of the objects that at least one `chosen` candidate `[B, N]` is matched to."""
    spare = gt.valid.shape[1]  # the candidates that are not chosen write to this extra column
    marks = gt.valid.new_zeros(len(chosen), spare + 1)
    return marks.scatter(1, torch.where(chosen, object_index, spare), True)[:, :spare]


def chunks(gt_boxes: Tensor, usable: Tensor) -> Iterator[slice]:
    """Yield slices of the objects. Each is small enough to compare with every candidate at once."""
    size = max(1, (GPU_PAIRS if usable.is_cuda else CPU_PAIRS) // usable.numel())
    for first in range(0, gt_boxes.shape[1], size):
        yield slice(first, first + size)


def _keep_better(best: Tensor, best_object: Tensor, ious: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Return each candidate's best IoU and object so far, after a chunk that starts at object `first`."""
    chunk_best, chunk_object = ious.max(dim=1)
    return torch.maximum(best, chunk_best), torch.where(chunk_best > best, chunk_object + first, best_object)
