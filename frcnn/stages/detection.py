"""The detection layer: it filters the scored boxes of each image into the final detections."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from frcnn.config.stages import Detection
from frcnn.ops.nms import nms, rivals
from frcnn.ops.rotated_nms import greedy_survivors, rival_ious
from frcnn.ops.top_k import top_k, trimmed
from frcnn.stages.trace import Filtered
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

DEFAULT = Detection()
MIN_SIDE = 0.01  # a box that is thinner than this after clipping is dropped
VOTERS = 10  # box voting uses the best `VOTERS * max_detections` candidates
ROTATED_CANDIDATES = 10  # rotated NMS compares the best `ROTATED_CANDIDATES * max_detections` candidates
MAX_ROTATED = 5000  # the most candidates for rotated NMS, whose memory grows with their square
MAX_EXTRA = 1000  # Soft-NMS rescores `3 * max_detections` boxes, but at most this many beyond the limit

# Any detection layer takes the candidate detections and the image sizes.
DetectionStage = Callable[[PaddedInstances, Tensor], Filtered]


@dataclass(frozen=True)
class DetectionLayer:
    """Applies the score threshold and NMS. The config's `detection` section describes the fields."""

    score_threshold: float | Tensor = DEFAULT.score_threshold
    nms_iou: float = DEFAULT.nms_iou
    soft_nms_sigma: float | None = DEFAULT.soft_nms_sigma
    max_detections: int = DEFAULT.max_detections
    vote_iou: float | None = DEFAULT.vote_iou
    overlap: boxes.Overlap = boxes.iou  # for Soft-NMS and box voting; plain NMS always uses IoU

    def __call__(self, candidates: PaddedInstances, image_sizes: Tensor) -> Filtered:
        """Return the best `candidates` of each image. Each candidate has one class and one score."""
        clipped = boxes.clip(candidates.boxes, image_sizes)
        usable = candidates.valid & boxes.larger_than(clipped, MIN_SIDE)
        confident = usable & (candidates.scores > self.score_threshold)
        limit = self.max_detections
        wanted = limit + min(2 * limit, MAX_EXTRA) if self.soft_nms_sigma else limit
        candidates = candidates.replace(boxes=clipped, valid=usable)
        if candidates.corners is None:
            survives_nms = nms(clipped, candidates.scores, candidates.labels, confident, self.nms_iou, wanted)
        else:
            compared = max(limit, min(ROTATED_CANDIDATES * limit, MAX_ROTATED))
            survives_nms = _rotated_nms(candidates, confident, self.nms_iou, compared)
        best, valid = trimmed(*top_k(candidates.scores, survives_nms, wanted))
        detections = candidates.take(best, valid)
        if self.soft_nms_sigma:
            scores = _soft_nms_scores(detections, self.soft_nms_sigma, self.overlap)
            valid = valid & (scores > self.score_threshold)
            survives_nms = survives_nms.scatter(1, best, valid)
            detections = detections.replace(scores=scores).take(*trimmed(*top_k(scores, valid, limit)))
        if self.vote_iou is not None and candidates.corners is None:
            voters = candidates.take(*top_k(candidates.scores, confident, VOTERS * self.max_detections))
            detections = detections.replace(
                boxes=_voted_boxes(detections, voters, self.vote_iou, self.overlap)
            )
        return Filtered(candidates, confident, survives_nms, detections)


def _rotated_nms(candidates: PaddedInstances, confident: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """Return a mask of the candidates that survive NMS by rotated IoU. Only the best `limit` take part."""
    index, valid = trimmed(*top_k(candidates.scores, confident, limit))
    best = candidates.take(index, valid)
    survives = greedy_survivors(rival_ious(best.corners, best.labels, valid) > iou_threshold, valid)
    return torch.zeros_like(confident).scatter(1, index, survives)


def _soft_nms_scores(detections: PaddedInstances, sigma: float, overlap: boxes.Overlap) -> Tensor:
    """Return each score, lowered according to its box's highest IoU with a better box of the same class.

    This is Soft-NMS (Bodla et al., 2017) in a single pass.
    """
    if detections.corners is None:
        ious = torch.where(rivals(detections.labels), overlap(detections.boxes, detections.boxes), 0)
    else:
        ious = rival_ious(detections.corners, detections.labels, detections.valid)
    return detections.scores * (ious.amax(-1).square() / -sigma).exp()


def _voted_boxes(
    detections: PaddedInstances, voters: PaddedInstances, min_iou: float, overlap: boxes.Overlap
) -> Tensor:
    """Return for each detection the score-weighted mean of the `voters` of its class that overlap it.

    This is box voting (Gidaris and Komodakis, 2015).
    """
    voter_boxes = torch.where(voters.valid[..., None], voters.boxes, 0)  # the padding may hold NaN
    near = (overlap(detections.boxes, voter_boxes) > min_iou) & voters.valid[:, None]
    same_class = detections.labels[..., None] == voters.labels[:, None]
    weights = torch.where(near & same_class, voters.scores[:, None], 0)
    total = weights.sum(-1, keepdim=True)
    with torch.autocast(weights.device.type, enabled=False):
        return torch.where(total > 0, weights @ voter_boxes / total.clamp(min=1e-12), detections.boxes)
