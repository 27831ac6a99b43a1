"""Faster R-CNN's four losses.

Each is summed over an image's samples, divided by the number of those samples, and averaged over the
images. No image's loss depends on another's, so a batch may be run in parts.
"""

import torch.nn.functional as F
from torch import Tensor

from frcnn.stages.anchor_target import AnchorTargets
from frcnn.stages.proposal_target import RoiTargets


def rpn_losses(logits: Tensor, offsets: Tensor, targets: AnchorTargets, beta: float) -> dict[str, Tensor]:
    """`logits` `[B, S]` and `offsets` `[B, S, 4]` are the predictions at the sampled anchors."""
    objectness = F.binary_cross_entropy_with_logits(
        logits.float(), targets.positive.float(), reduction="none"
    )
    box = F.smooth_l1_loss(offsets.float(), targets.offsets, beta=beta, reduction="none").sum(-1)
    return {
        "rpn_objectness": _average(objectness, targets.valid),
        "rpn_box": _average(box * targets.positive, targets.valid),
    }


def roi_losses(logits: Tensor, offsets: Tensor, targets: RoiTargets, beta: float) -> dict[str, Tensor]:
    """`logits` is `[B, S, 1 + K]` and `offsets` `[B, S, K, 4]`. Only the true class's box is trained."""
    classes = targets.classes[..., None]
    classification = -logits.log_softmax(-1).gather(-1, classes)[..., 0]
    own_offsets = offsets.gather(2, (classes - 1).clamp(min=0)[..., None].expand(-1, -1, 1, 4))[:, :, 0]
    box = F.smooth_l1_loss(own_offsets, targets.offsets, beta=beta, reduction="none").sum(-1)
    return {
        "roi_class": _average(classification, targets.valid),
        "roi_box": _average(box * (targets.classes > 0), targets.valid),
    }


def _average(losses: Tensor, valid: Tensor) -> Tensor:
    return ((losses * valid).sum(1) / valid.sum(1).clamp(min=1)).mean()
