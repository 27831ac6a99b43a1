"""The RoI head, which pools each RoI into one vector and predicts a class and a box from it.

Shapes: B images, R RoIs in each image, P bins on each side of a RoI, C channels, K classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from frcnn.models.branch import RoIBranch, branch_losses
from frcnn.models.losses import BoxLoss, Losses, Regression, average, nan_unless_finite
from frcnn.models.pooling import BackboneClassifier, Features, Pooler
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetStage, RoiTargets
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes
from frcnn.structures.batch import Batch
from frcnn.structures.box_coder import BoxCoder
from frcnn.structures.padded import PaddedInstances


class Candidates(NamedTuple):
    """The scored boxes that a head passes to the detection layer."""

    detections: PaddedInstances  # [B, R × K], in no order
    origins: Tensor  # [B, R × K, 4] the proposal that each box was refined from
    steps: Mapping[str, Survivors] = {}  # the proposals that passed each of the head's own filters

    @classmethod
    def of(cls, proposals: Proposals, refined: Tensor, scores: Tensor) -> Self:
        """Return the candidates for `scores` `[B, R, K]` and `refined` boxes `[B, R, K or 1, 4]`."""
        refined, origins = (each.expand(*scores.shape, 4) for each in (refined, proposals.boxes[:, :, None]))
        return cls(PaddedInstances.for_each_class(refined, scores, proposals.valid), origins.flatten(1, 2))


class RoIHead(nn.Module, ABC):
    """The second stage of Faster R-CNN. It has one method for training and one for inference."""

    @abstractmethod
    def losses(self, features: Features, proposals: Proposals, batch: Batch) -> Losses:
        """Sample RoIs from the `proposals`, and return the losses on them."""

    @abstractmethod
    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        """Return a box and a score for each proposal and class."""


class BoxHead(RoIHead):
    """Fast R-CNN's head, which classifies each RoI and refines its box."""

    def __init__(
        self,
        *,
        pooler: Pooler,
        trunk: nn.Module,  # maps pooled RoIs [B × R, P, P, C] to vectors
        width: int,  # the length of those vectors
        num_classes: int,
        proposal_target_layer: ProposalTargetStage,
        max_foreground: int,  # the most foreground RoIs that the layer samples from one image
        box_coder: BoxCoder,
        box_loss: BoxLoss,
        shared_box: bool,  # the config's `roi_head` and `detection` sections describe these three
        iou_targets: bool,
        objectness_weight: float,
        classify_backbone: BackboneClassifier | None,
        num_deltas: int = 4,  # for one box
    ) -> None:
        super().__init__()
        self.pooler, self.trunk = pooler, trunk
        self.proposal_target_layer, self.max_foreground = proposal_target_layer, max_foreground
        self.box_coder, self.box_loss, self.num_deltas = box_coder, box_loss, num_deltas
        self.iou_targets, self.objectness_weight = iou_targets, objectness_weight
        # These keep PyTorch's initialisation. With the paper's far smaller one, short runs learn too slowly.
        self.classify = nn.Linear(width, num_classes + 1)
        self.regress = nn.Linear(width, num_deltas if shared_box else num_classes * num_deltas)
        self.classify_backbone = classify_backbone
        self.branches = nn.ModuleList()  # a caller's own; each is a `RoIBranch`
        self.mask_branch: RoIBranch | None = None

    @property
    def all_branches(self) -> list[nn.Module]:
        """The caller's branches, followed by the mask branch if there is one."""
        return [*self.branches, *([] if self.mask_branch is None else [self.mask_branch])]

    def forward(self, features: Features, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits `[B, R, 1 + K]`, background first, and the deltas `[B, R, K or 1, 4]`."""
        vectors = self.trunk(self.pooler(features, rois).flatten(0, 1)).unflatten(0, rois.shape[:2])
        logits = self.classify(vectors).float()
        if self.classify_backbone is not None:
            logits = logits + self.classify_backbone.logits(features.backbone, rois)
        return logits, self.regress(vectors).float().unflatten(-1, (-1, self.num_deltas))

    def losses(self, features: Features, proposals: Proposals, batch: Batch) -> Losses:
        targets, gt_matched, stats = self.proposal_target_layer(proposals, batch.gt, batch.seeds)
        terms = self.box_losses(features, targets, batch)
        if branches := self.all_branches:
            terms = terms | branch_losses(branches, features, targets, batch.gt, self.max_foreground)
        return Losses(terms, {"proposal_target": stats}, gt_matched)

    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        logits, deltas = self(features, proposals.boxes)
        scores = self.scores(logits.softmax(-1), proposals)
        return Candidates.of(proposals, self.refine(proposals.boxes, deltas), scores)

    def box_losses(self, features: Features, targets: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """Run the head on the sampled RoIs, and return its classification loss and box loss."""
        logits, deltas = self(features, targets.rois)
        return self.loss_terms(logits, deltas, targets)

    def loss_terms(self, logits: Tensor, deltas: Tensor, targets: RoiTargets) -> dict[str, Tensor]:
        """Return the two losses of one prediction. Only the box of the true class is trained."""
        classes, foreground = targets.classes[..., None], targets.classes > 0
        own = self.deltas_of((targets.classes - 1).clamp(min=0), deltas)
        regression = Regression(own, targets.rois, targets.gt_boxes, self.box_coder)
        regression, log_scores = regression.only(foreground), logits.log_softmax(-1)
        classification = -log_scores.gather(-1, classes)[..., 0]
        if self.iou_targets:  # the target is the refined box's IoU for the class, and 1 - IoU for background
            iou = self.paired_iou(regression.boxes.detach(), regression.gt_boxes)
            classification = torch.lerp(-log_scores[..., 0], classification, iou)
        terms = {
            "roi_class": average(classification, targets.valid),
            "roi_box": average(self.box_loss(regression) * foreground, targets.valid),
        }
        return nan_unless_finite(terms, logits, deltas)

    def paired_iou(self, predicted: Tensor, gt_boxes: Tensor) -> Tensor:
        """Return the IoU of each refined box with its ground truth."""
        return boxes.paired_iou(predicted, gt_boxes)

    def deltas_of(self, labels: Tensor, deltas: Tensor) -> Tensor:
        """Return each RoI's deltas `[B, R, 4]` for its class in `labels` `[B, R]`."""
        if deltas.shape[2] == 1:
            return deltas[:, :, 0]
        return deltas.gather(2, labels[..., None, None].expand(-1, -1, 1, self.num_deltas))[:, :, 0]

    def refine(self, rois: Tensor, deltas: Tensor) -> Tensor:
        """Return the `rois` moved by the deltas of each class, `[B, R, K or 1, 4]`."""
        return self.box_coder.decode(deltas, rois[:, :, None])

    def scores(self, probabilities: Tensor, proposals: Proposals) -> Tensor:
        """Return the scores `[B, R, K]`: a weighted geometric mean of class probability and objectness."""
        weight = self.objectness_weight
        if not weight:
            return probabilities[..., 1:]
        return probabilities[..., 1:] ** (1 - weight) * proposals.objectness[..., None] ** weight
