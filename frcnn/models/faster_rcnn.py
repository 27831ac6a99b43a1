"""Faster R-CNN: the networks, joined by the three stages."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from frcnn import boxes
from frcnn.anchors.grid import AnchorGrid, make_grid
from frcnn.config import Config
from frcnn.errors import UserError
from frcnn.models.backbone import PROBE_SIZE, Backbone
from frcnn.models.fast_conv import use_fast_convs
from frcnn.models.folding import fold_frozen_norms
from frcnn.models.fpn import FeaturePyramid
from frcnn.models.losses import roi_losses, rpn_losses
from frcnn.models.roi_head import BoxHead, make_trunk
from frcnn.models.rpn_head import RpnHead
from frcnn.ops.table import make_table
from frcnn.stages.anchor_target import AnchorTargetLayer, AnchorTargets
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.proposal import ProposalLayer, predicted_boxes
from frcnn.stages.proposal_target import ProposalTargetLayer, RoiTargets
from frcnn.stages.trace import Survivors, Trace
from frcnn.tensors import Batch, Detections


class Losses(NamedTuple):
    terms: dict[str, Tensor]  # scalars, whose sum is minimised
    stats: dict[str, dict[str, Tensor]]  # by stage, what it took in and let through in each image
    served: dict[str, Tensor]  # [B, G] masks of the objects that the stages matched and sampled


class FasterRCNN(nn.Module):
    def __init__(self, config: Config, classes: int, load_pretrained: bool = True) -> None:
        """Pass `load_pretrained=False` when saved weights will replace the initial ones."""
        super().__init__()
        self.config, self.classes = config, classes
        model, rpn_strides, roi_strides = config.model, config.anchors.strides, _roi_strides(config)
        self.strides = sorted({*rpn_strides, *roi_strides})
        if not model.fpn and len(self.strides) > 1:
            raise UserError(
                "model.fpn: false gives one feature map. Set anchors.strides to one, such as [16]."
            )

        self.backbone = Backbone(model, None if model.fpn else self.strides[0], load_pretrained)
        channels = model.fpn_channels if model.fpn else self.backbone.channels[self.strides[0]]
        self.fpn = (
            FeaturePyramid(self.backbone.channels, self.strides, channels) if model.fpn else nn.Identity()
        )
        shapes = max(map(len, config.anchors.level_shapes()))
        self.rpn_head = RpnHead(channels, config.rpn.channels or channels, shapes)
        trunk, width = make_trunk(config.roi_head, model, roi_strides, channels, load_pretrained)
        self.roi_head = BoxHead(config.roi_head, roi_strides, trunk, width, classes)

        self.proposal_layer = ProposalLayer(config.proposal)
        self.anchor_target_layer = AnchorTargetLayer(config.anchor_target)
        self.proposal_target_layer = ProposalTargetLayer(config.proposal_target, config.roi_head.box_weights)
        self.detection_layer = DetectionLayer(config.detection)

        if model.norm_is_frozen:
            self._freeze_norms(channels)
        use_fast_convs(self)
        self.to(memory_format=torch.channels_last).train()

    def forward(self, batch: Batch) -> Losses:
        """The training pass."""
        config = self.config
        maps, grid = self._features(batch.images, batch.sizes)
        table = make_table(maps)

        # The RPN predicts at every anchor, and the proposal layer keeps the best boxes.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not config.rpn.sampled_backward):
            logits, offsets = self.rpn_head(maps, grid)
        proposals = self.proposal_layer(logits, offsets, grid, batch.sizes, training=True)

        # The anchor target layer picks the anchors that the RPN learns from.
        anchors = self.anchor_target_layer(grid, batch.truth, batch.sizes, batch.seeds)
        if config.rpn.sampled_backward:
            torch.clear_autocast_cache()  # in older PyTorch it holds the weights as cast without a gradient
            logits, offsets = self.rpn_head.at(table, grid, anchors.indices)
        else:
            logits, offsets = logits.gather(1, anchors.indices), boxes.take(offsets, anchors.indices)
        losses = rpn_losses(logits, offsets, anchors, config.rpn.box_beta)

        # The proposal target layer picks the RoIs that the head learns from.
        rois = self.proposal_target_layer(proposals, batch.truth, batch.seeds)
        logits, offsets = self.roi_head(table, rois.rois)
        losses |= roi_losses(logits, offsets, rois, config.roi_head.box_beta)

        stats = {"proposal": proposals.stats, "anchor_target": anchors.stats, "proposal_target": rois.stats}
        return Losses(losses, stats, _served(anchors, rois, config))

    def detect(self, images: Tensor, image_sizes: Tensor) -> Detections:
        """Boxes are in the pixels of `images`."""
        return self.trace(images, image_sizes, from_anchors=False).filtered.detections

    @torch.no_grad()
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        """The inference pass, with what each step let through."""
        maps, grid = self._features(images, image_sizes)
        rpn_logits, rpn_offsets = self.rpn_head(maps, grid)
        proposals = self.proposal_layer(rpn_logits, rpn_offsets, grid, image_sizes, training=False)
        logits, offsets = self.roi_head(make_table(maps), proposals.boxes)

        # Each proposal becomes one candidate for each class.
        scores = logits.softmax(-1)[..., 1:]
        origins = proposals.boxes[:, :, None].expand_as(offsets)
        refined = boxes.decode(offsets, origins, self.config.roi_head.box_weights)
        labels = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)
        valid = proposals.valid[..., None].expand_as(scores)
        candidates = Detections(*(tensor.flatten(1, 2) for tensor in (refined, scores, labels, valid)))

        first = {"anchors": _within_reach(grid, rpn_offsets, image_sizes)} if from_anchors else {}
        return Trace(
            first | proposals.steps, origins.flatten(1, 2), self.detection_layer(candidates, image_sizes)
        )

    def dense_parts(self) -> list[nn.Module]:
        """The networks, whose shapes follow from the batch's padded size alone."""
        return [self.backbone, self.fpn, self.rpn_head, self.roi_head.trunk]

    def train(self, mode: bool = True) -> Self:
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for norm in self._batch_norms():
            if not any(parameter.requires_grad for parameter in norm.parameters()):
                norm.eval()
        return self

    def _features(self, images: Tensor, image_sizes: Tensor) -> tuple[dict[int, Tensor], AnchorGrid]:
        features = self.fpn(self.backbone(images, image_sizes))
        maps = {stride: features[stride] for stride in self.strides}
        map_sizes = [maps[stride].shape[2:] for stride in self.config.anchors.strides]
        return maps, make_grid(self.config.anchors, map_sizes, images.device)

    def _freeze_norms(self, channels: int) -> None:
        for norm in self._batch_norms():
            norm.requires_grad_(False)
        image, bins = torch.zeros(1, *PROBE_SIZE, 3, requires_grad=True), self.config.roi_head.pool_size
        pooled = torch.zeros(1, bins, bins, channels, requires_grad=True)
        fold_frozen_norms(
            self.eval(),
            lambda: [*self.backbone(image, torch.tensor([PROBE_SIZE])).values(), self.roi_head.trunk(pooled)],
        )

    def _batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]


def _within_reach(grid: AnchorGrid, offsets: Tensor, image_sizes: Tensor) -> Survivors:
    """Every anchor, as it lies and as the RPN moves it."""
    moved = predicted_boxes(offsets, grid.boxes, image_sizes)
    return Survivors(
        torch.cat([grid.boxes.expand_as(moved), moved], 1), grid.over_image(image_sizes).repeat(1, 2)
    )


def _served(anchors: AnchorTargets, rois: RoiTargets, config: Config) -> dict[str, Tensor]:
    return {
        "matched_to_an_anchor": anchors.matched > 0,
        "matched_without_the_fallback": (anchors.matched > 0)
        & (anchors.best_iou >= config.anchor_target.positive_iou),
        "sampled_for_the_RPN": anchors.sampled > 0,
        "sampled_for_the_head": rois.sampled > 0,
    }


def _roi_strides(config: Config) -> list[int]:
    if config.roi_head.strides is not None:
        return sorted(set(config.roi_head.strides))
    anchor_strides = config.anchors.strides
    return [stride for stride in anchor_strides if stride <= 32] or [anchor_strides[0]]
