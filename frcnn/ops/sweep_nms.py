"""NMS for thousands of small boxes on a CPU. It compares only boxes that lie at about the same height."""

import torch
import torchvision
from torch import Tensor

from frcnn.structures.boxes import iou

MIN_BOXES = 1500  # with fewer boxes, comparing every pair is faster
BAND = 128  # this many boxes are compared at once with the boxes that they may overlap
MAX_SHARE, MAX_PAIRS = 0.12, 1 << 24  # with a larger share or number of pairs, torchvision is as fast
MARGIN = 1e-3  # a share of a box's height that allows for rounding


def sweep_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices that `torchvision.ops.nms` keeps, in any order."""
    count = len(boxes)
    if count < MIN_BOXES or boxes.device.type != "cpu":
        return torchvision.ops.nms(boxes, scores, iou_threshold)

    # If box b starts below the top of box a by a share s of a's height, their IoU is at most 1 - s.
    tops, order = boxes[:, 1].sort()
    reach = tops + (boxes[order, 3] - tops) * (1 - iou_threshold + MARGIN)
    ends = torch.searchsorted(tops, reach, right=True).tolist()
    bands = [(first, max(ends[first : first + BAND])) for first in range(0, count, BAND)]
    if BAND * sum(end - first for first, end in bands) > min(MAX_SHARE * count**2, MAX_PAIRS):
        return torchvision.ops.nms(boxes, scores, iou_threshold)
    by_top, overlaps = boxes[order], []
    for first, end in bands:
        ious = iou(by_top[first : first + BAND], by_top[first:end])
        overlaps.append((ious.triu_(1).double() > iou_threshold).nonzero() + first)

    by_score = scores.argsort(descending=True, stable=True)
    better, worse = by_score.argsort()[order][torch.cat(overlaps)].aminmax(dim=1)  # as ranks
    keep = torch.ones(count, dtype=torch.bool)
    while True:  # each round settles the next link of every chain of overlaps, as in Cluster-NMS
        before, keep = keep, torch.ones_like(keep).index_fill_(0, worse[keep[better]], False)
        if keep.equal(before):
            return by_score[keep]
