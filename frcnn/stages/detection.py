"""The last filter: from scored boxes to each image's detections.

B images, K candidates, each with one class and one score.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from frcnn.ops.nms import nms
from frcnn.ops.top_k import top_k
from frcnn.stages.trace import Filtered
from frcnn.structures import boxes
from frcnn.structures.padded import PaddedInstances

MIN_SIDE = 0.01  # a box clipped to a sliver is no detection
VOTERS = 10  # the best candidates vote: this many for each detection
MOST_SPARE = 1000  # Soft-NMS ranks three times the detections anew, but no more than this many extra


@dataclass(frozen=True)
class DetectionLayer:
    """The fields are the keys of the config's `detection` section."""

    score_threshold: float | Tensor = 0.05
    nms_iou: float = 0.5
    soft_nms_sigma: float | None = None
    max_detections: int = 100
    vote_iou: float | None = None

    def __call__(self, candidates: PaddedInstances, image_sizes: Tensor) -> Filtered:
        clipped = boxes.clip(candidates.boxes, image_sizes)
        usable = candidates.valid & boxes.larger_than(clipped, MIN_SIDE)
        confident = usable & (candidates.scores > self.score_threshold)
        limit = self.max_detections
        wanted = limit + min(2 * limit, MOST_SPARE) if self.soft_nms_sigma else limit
        survives_nms = nms(clipped, candidates.scores, candidates.labels, confident, self.nms_iou, wanted)
        best, valid = top_k(candidates.scores, survives_nms, wanted)
        candidates = candidates.replace(boxes=clipped, valid=usable)
        detections = candidates.take(best, valid)
        if self.soft_nms_sigma:
            scores = _decayed(detections, self.soft_nms_sigma)
            valid = valid & (scores > self.score_threshold)
            survives_nms = survives_nms.scatter(1, best, valid)
            detections = detections.replace(scores=scores).take(*top_k(scores, valid, limit))
        if self.vote_iou is not None:
            voters = candidates.take(*top_k(candidates.scores, confident, VOTERS * self.max_detections))
            detections = detections.replace(boxes=_voted(detections, voters, self.vote_iou))
        return Filtered(candidates, confident, survives_nms, detections)


def _decayed(detections: PaddedInstances, sigma: float) -> Tensor:
    """Soft-NMS (Bodla et al., 2017) in one pass: a score falls by its box's highest IoU with a better one."""
    rank = torch.arange(detections.scores.shape[1], device=detections.scores.device)
    is_rival = (detections.labels[:, :, None] == detections.labels[:, None]) & (rank < rank[:, None])
    overlap = torch.where(is_rival, boxes.iou(detections.boxes, detections.boxes), 0).amax(-1)
    return detections.scores * (overlap.square() / -sigma).exp()


def _voted(detections: PaddedInstances, voters: PaddedInstances, min_iou: float) -> Tensor:
    """Box voting (Gidaris and Komodakis, 2015): the mean, by score, of the class's boxes near each."""
    near = (boxes.iou(detections.boxes, voters.boxes) > min_iou) & voters.valid[:, None]
    weights = (near & (detections.labels[..., None] == voters.labels[:, None])) * voters.scores[:, None]
    total = weights.sum(-1, keepdim=True)
    with torch.autocast(weights.device.type, enabled=False):
        return torch.where(total > 0, weights @ voters.boxes / total.clamp(min=1e-12), detections.boxes)
