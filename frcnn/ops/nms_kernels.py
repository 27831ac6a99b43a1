"""Exact NMS on a GPU with fixed shapes and no wait for the host, as two Triton kernels.

A run is the boxes of one image and one pyramid level. The first kernel sets a bit for each pair of boxes that
overlap. The second goes through each run in order, 64 boxes at a time. All runs are processed in parallel.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from frcnn.structures.batch import constant


def sorted_nms(boxes: Tensor, valid: Tensor, counts: Sequence[int], iou_threshold: float) -> Tensor:
    """Return a mask of the boxes that survive NMS. The arguments are those of `nms.sorted_nms`."""
    (images, total), chunks = valid.shape, triton.cdiv(max(counts), 64)
    words, runs = triton.next_power_of_2(chunks), images * len(counts)
    starts = constant(list(accumulate(counts, initial=0)), boxes.device, torch.int32)
    bits = torch.empty(runs, chunks * 64, words, dtype=torch.long, device=boxes.device)
    keep = torch.empty(valid.shape, dtype=torch.bool, device=boxes.device)
    layout = (starts, len(counts), total, chunks)
    _overlaps[runs, chunks, chunks](boxes.float().contiguous(), bits, iou_threshold, *layout, WORDS=words)
    _walk[runs,](bits, valid.contiguous(), keep, *layout, WORDS=words, num_warps=4 if words <= 64 else 16)
    return keep


@triton.jit
def _run(starts: tl.tensor, levels: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Return the index of the first box in this program's run, and the number of boxes in the run."""
    level = tl.program_id(0) % levels
    start = tl.load(starts + level)
    return (tl.program_id(0) // levels).to(tl.int64) * total + start, tl.load(starts + level + 1) - start


@triton.jit
def _corners(boxes: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tuple:
    at = boxes + 4 * index
    return (
        tl.load(at, inside, 0),
        tl.load(at + 1, inside, 0),
        tl.load(at + 2, inside, 0),
        tl.load(at + 3, inside, 0),
    )


@triton.jit(do_not_specialize=["levels", "total", "chunks"])
def _overlaps(
    boxes: tl.tensor,
    bits: tl.tensor,
    threshold: tl.tensor,
    starts: tl.tensor,
    levels: tl.tensor,
    total: tl.tensor,
    chunks: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    first, count = _run(starts, levels, total)
    lanes = tl.arange(0, 64)
    if tl.program_id(1) <= tl.program_id(2) and tl.program_id(2) * 64 < count:
        rows = tl.program_id(1) * 64 + lanes
        i, j = rows[:, None], tl.program_id(2) * 64 + lanes[None, :]
        ax1, ay1, ax2, ay2 = _corners(boxes, first + i, i < count)
        bx1, by1, bx2, by2 = _corners(boxes, first + j, j < count)
        width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0)
        shared = width * tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0)
        union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
        suppresses = (tl.div_rn(shared, union) > threshold) & (j > i)
        word = tl.sum(suppresses.to(tl.int64) << lanes[None, :].to(tl.int64), axis=1)
        tl.store(bits + (tl.program_id(0).to(tl.int64) * chunks * 64 + rows) * WORDS + tl.program_id(2), word)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit(do_not_specialize=["levels", "total", "chunks"])
def _walk(
    bits: tl.tensor,
    valid: tl.tensor,
    keep: tl.tensor,
    starts: tl.tensor,
    levels: tl.tensor,
    total: tl.tensor,
    chunks: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    first, count = _run(starts, levels, total)
    bits += tl.program_id(0).to(tl.int64) * chunks * 64 * WORDS
    lanes, words = tl.arange(0, 64), tl.arange(0, WORDS)
    suppressed = tl.zeros([WORDS], tl.int64)
    for chunk in range(tl.cdiv(count, 64)):
        rows = chunk * 64 + lanes
        invalid = tl.load(valid + first + rows, rows < count, 0) == 0
        dead = tl.sum(tl.where(words == chunk, suppressed, 0)) | tl.sum(
            invalid.to(tl.int64) << lanes.to(tl.int64)
        )
        for lane in tl.static_range(64):
            dead |= tl.load(bits + (chunk * 64 + lane) * WORDS + chunk) & (((dead >> lane) & 1) - 1)
        alive = ((dead >> lanes.to(tl.int64)) & 1) == 0
        tl.store(keep + first + rows, alive, rows < count)
        later = alive[:, None] & (words[None, :] > chunk) & (words[None, :] * 64 < count)
        suppressed |= tl.reduce(tl.load(bits + rows[:, None] * WORDS + words[None, :], later, 0), 0, _either)
