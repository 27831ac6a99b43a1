"""The losses under IoU matching: Faster R-CNN's four, and RetinaNet's two.

Each is summed over an image's samples, divided by the number of those samples (for RetinaNet, of its
positives), and averaged over the images. No image's loss depends on another's, so a batch may be run in
parts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn import boxes
from frcnn.config.model import RetinaNet
from frcnn.models.detector import Dense
from frcnn.stages.anchor_target import AnchorTargets
from frcnn.stages.matching import Match
from frcnn.stages.proposal import ANCHOR_BOX_WEIGHTS
from frcnn.stages.proposal_target import RoiTargets
from frcnn.tensors import GroundTruth


def rpn_losses(logits: Tensor, deltas: Tensor, targets: AnchorTargets, beta: float) -> dict[str, Tensor]:
    """`logits` `[B, S]` and `deltas` `[B, S, 4]` are the predictions at the sampled anchors."""
    objectness = F.binary_cross_entropy_with_logits(
        logits.float(), targets.positive.float(), reduction="none"
    )
    box = F.smooth_l1_loss(deltas.float(), targets.deltas, beta=beta, reduction="none").sum(-1)
    return {
        "objectness": _average(objectness, targets.valid),
        "box": _average(box * targets.positive, targets.valid),
    }


def roi_losses(logits: Tensor, deltas: Tensor, targets: RoiTargets, beta: float) -> dict[str, Tensor]:
    """`logits` is `[B, S, 1 + K]` and `deltas` `[B, S, K, 4]`. Only the true class's box is trained."""
    classes = targets.classes[..., None]
    classification = -logits.log_softmax(-1).gather(-1, classes)[..., 0]
    own_deltas = deltas.gather(2, (classes - 1).clamp(min=0)[..., None].expand(-1, -1, 1, 4))[:, :, 0]
    box = F.smooth_l1_loss(own_deltas, targets.deltas, beta=beta, reduction="none").sum(-1)
    return {
        "roi_class": _average(classification, targets.valid),
        "roi_box": _average(box * (targets.classes > 0), targets.valid),
    }


def focal_losses(dense: Dense, labels: Match, gt: GroundTruth, config: RetinaNet) -> dict[str, Tensor]:
    """Over every positive and negative anchor. The focal loss makes light of the many easy ones."""
    classes = torch.arange(dense.logits.shape[-1], device=dense.logits.device)
    wanted = (gt.labels.gather(1, labels.object_index)[..., None] == classes) & labels.positive[..., None]
    wrong = torch.where(wanted, -dense.logits, dense.logits).float()  # the logit of the wrong answer
    balance = torch.where(wanted, config.alpha, 1 - config.alpha)
    focal = (balance * (config.gamma * F.logsigmoid(wrong)).exp() * F.softplus(wrong)).sum(-1)
    targets = boxes.encode(boxes.take(gt.boxes, labels.object_index), dense.grid.boxes, ANCHOR_BOX_WEIGHTS)
    box = F.smooth_l1_loss(dense.deltas, targets, beta=config.box_beta, reduction="none").sum(-1)
    positives = labels.positive.sum(1).clamp(min=1)
    return {
        "class": ((focal * (labels.positive | labels.negative)).sum(1) / positives).mean(),
        "box": _average(box, labels.positive),
    }


def _average(losses: Tensor, valid: Tensor) -> Tensor:
    return ((losses * valid).sum(1) / valid.sum(1).clamp(min=1)).mean()
