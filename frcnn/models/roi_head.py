"""The RoI head: pool each RoI, describe it by one vector, and predict its class and box.

B images, R RoIs per image, P bins per side, C channels, K classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.models.losses import BoxLoss, Losses, Regression, average
from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import FeatureTable, make_table
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetLayer, RoiTargets
from frcnn.structures import boxes
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances


class Features(NamedTuple):
    """What a head can pool from."""

    pyramid: FeatureTable
    backbone: Mapping[int, Tensor]  # [B, C, h, w] by stride


class Candidates(NamedTuple):
    """What a head offers to the detection layer."""

    detections: PaddedInstances  # [B, R × K], in no order
    origins: Tensor  # [B, R × K, 4] the proposal that each was refined from

    @classmethod
    def of(cls, proposals: Proposals, refined: Tensor, scores: Tensor) -> Self:
        """From each class's boxes `[B, R, K, 4]`, or one for all `[B, R, 1, 4]`, and scores `[B, R, K]`."""
        refined, origins = (each.expand(*scores.shape, 4) for each in (refined, proposals.boxes[:, :, None]))
        return cls(PaddedInstances.for_each_class(refined, scores, proposals.valid), origins.flatten(1, 2))


class RoIHead(nn.Module, ABC):
    """The second stage, in two halves."""

    @abstractmethod
    def losses(self, features: Features, proposals: Proposals, batch: Batch) -> Losses: ...

    @abstractmethod
    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates: ...


@dataclass(frozen=True)
class Pooler:
    """RoIAlign with its settings: `[B, R, 4]` RoIs give `[B, R, P, P, C]`."""

    strides: Sequence[int]
    size: int = 7
    sampling_ratio: int = 2
    aligned: bool = True

    def __call__(self, features: Features, rois: Tensor) -> Tensor:
        return roi_align(features.pyramid, rois, self.strides, self.size, self.sampling_ratio, self.aligned)


class BackboneClassifier(nn.Linear):
    """Class logits straight from the backbone's last two maps, averaged over each RoI.

    The pretrained features tell classes apart from the start, long before a new pyramid and trunk do.
    """

    def __init__(self, channels: Mapping[int, int], num_classes: int) -> None:
        strides = sorted(channels)[-2:]
        super().__init__(sum(channels[stride] for stride in strides), num_classes + 1, bias=False)
        self.strides = strides
        nn.init.zeros_(self.weight)

    def logits(self, maps: Mapping[int, Tensor], rois: Tensor) -> Tensor:
        """`[B, R, 1 + K]`. The layer is linear, so it can come before the pooling, which is then narrow."""
        stride, size = self.strides[0], maps[self.strides[0]].shape[2:]
        cells = torch.cat([F.interpolate(maps[each], size).permute(0, 2, 3, 1) for each in self.strides], -1)
        table = make_table({stride: self(cells).permute(0, 3, 1, 2)})
        return roi_align(table, rois, [stride], bins=1, samples=3, aligned=True).flatten(2)


class BoxHead(RoIHead):
    """Fast R-CNN's head."""

    def __init__(
        self,
        pooler: Pooler,
        trunk: nn.Module,
        width: int,
        num_classes: int,
        proposal_target_layer: ProposalTargetLayer,
        box_loss: BoxLoss,
        box_weights: Sequence[float] = (10, 10, 5, 5),
        shared_box: bool = False,
        iou_targets: bool = False,
        objectness_weight: float = 0.0,
        classify_backbone: BackboneClassifier | None = None,
    ) -> None:
        """`trunk` maps pooled RoIs `[B × R, P, P, C]` to vectors of `width`."""
        super().__init__()
        self.pooler, self.trunk, self.proposal_target_layer = pooler, trunk, proposal_target_layer
        self.box_loss, self.box_weights = box_loss, box_weights
        self.iou_targets, self.objectness_weight = iou_targets, objectness_weight
        # PyTorch's default initialisation. The paper's far smaller one starves the trunk in short runs.
        self.classify = nn.Linear(width, num_classes + 1)
        self.regress = nn.Linear(width, 4 if shared_box else num_classes * 4)
        self.classify_backbone = classify_backbone

    def forward(self, features: Features, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, R, 1 + K]`, background first, and deltas `[B, R, K, 4]`, or one box's for all."""
        vectors = self.trunk(self.pooler(features, rois).flatten(0, 1)).unflatten(0, rois.shape[:2])
        logits = self.classify(vectors).float()
        if self.classify_backbone is not None:
            logits = logits + self.classify_backbone.logits(features.backbone, rois)
        return logits, self.regress(vectors).float().unflatten(-1, (-1, 4))

    def losses(self, features: Features, proposals: Proposals, batch: Batch) -> Losses:
        targets, gt_matched, stats = self.proposal_target_layer(proposals, batch.gt, batch.seeds)
        logits, deltas = self(features, targets.rois)
        return Losses(self.loss_terms(logits, deltas, targets), {"proposal_target": stats}, gt_matched)

    def detect(self, features: Features, proposals: Proposals, image_sizes: Tensor) -> Candidates:
        logits, deltas = self(features, proposals.boxes)
        scores = self.scores(logits.softmax(-1), proposals)
        return Candidates.of(proposals, self.refine(proposals.boxes, deltas), scores)

    def loss_terms(self, logits: Tensor, deltas: Tensor, targets: RoiTargets) -> dict[str, Tensor]:
        """Only the true class's box is trained."""
        classes, foreground = targets.classes[..., None], targets.classes > 0
        own = self.deltas_of((targets.classes - 1).clamp(min=0), deltas)
        regression = Regression(own, targets.rois, targets.gt_boxes, self.box_weights)
        regression, log_scores = regression.only(foreground), logits.log_softmax(-1)
        classification = -log_scores.gather(-1, classes)[..., 0]
        if self.iou_targets:  # the class gets the refined box's IoU, and the background the rest
            iou = boxes.paired_iou(regression.boxes.detach(), regression.gt_boxes)
            classification = torch.lerp(-log_scores[..., 0], classification, iou)
        return {
            "roi_class": average(classification, targets.valid),
            "roi_box": average(self.box_loss(regression) * foreground, targets.valid),
        }

    def deltas_of(self, labels: Tensor, deltas: Tensor) -> Tensor:
        """`[B, R, 4]`: the deltas for each RoI's class in `labels` `[B, R]`."""
        if deltas.shape[2] == 1:
            return deltas[:, :, 0]
        return deltas.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]

    def refine(self, rois: Tensor, deltas: Tensor) -> Tensor:
        return boxes.decode(deltas, rois[:, :, None], self.box_weights)

    def scores(self, probabilities: Tensor, proposals: Proposals) -> Tensor:
        """`[B, R, K]`: the weighted geometric mean of each class's probability and the RPN's objectness."""
        weight = self.objectness_weight
        if not weight:
            return probabilities[..., 1:]
        return probabilities[..., 1:] ** (1 - weight) * proposals.objectness[..., None] ** weight
