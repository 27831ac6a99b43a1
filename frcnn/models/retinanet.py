"""RetinaNet (Lin et al., 2017): one stage, whose predictions at the anchors are the detections."""

import torch
from torch import Tensor, nn

from frcnn import boxes
from frcnn.anchors.grid import AnchorGrid
from frcnn.config import Config
from frcnn.models.detector import Dense, Detector, Losses, OutputRows
from frcnn.models.free_anchor import free_anchor_losses
from frcnn.models.losses import focal_losses
from frcnn.models.towers import Towers
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.proposal import predicted_boxes, top_k_by_level
from frcnn.stages.trace import Survivors, Trace
from frcnn.tensors import Batch, Detections


class RetinaNet(Detector):
    def __init__(self, config: Config, classes: int, load_pretrained: bool = True) -> None:
        super().__init__(config, classes, config.anchors.strides, load_pretrained)
        self.towers = Towers(
            self.channels,
            config.retinanet.depth,
            config.anchors.most_shapes(),
            classes,
            prior=config.free_anchor.prior if config.matches_freely else config.retinanet.prior,
            units=config.anchor_delta_weights,
        )
        self.anchor_target_layer = AnchorTargetLayer(config.anchor_target)
        self.anchor_bag_layer = AnchorBagLayer(config.free_anchor, config.anchor_target)
        self._finish()

    def forward(self, batch: Batch, objects: Tensor | None = None) -> Losses:
        dense = self.at_anchors(*self.features(batch.images, batch.sizes))
        if self.config.matches_freely:
            bags = self.anchor_bag_layer(dense.grid, dense.deltas, batch.gt, batch.sizes, self.classes)
            return free_anchor_losses(dense, bags, objects, self.config.free_anchor)
        anchors = self.anchor_target_layer.label(dense.grid, batch.gt, batch.sizes)  # and sample none
        terms = focal_losses(dense, anchors.match, batch.gt, self.config.retinanet)
        return Losses(terms, {"anchor_target": anchors.stats}, anchors.served)

    @torch.no_grad()
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        dense = self.at_anchors(*self.features(images, image_sizes))
        grid, k = dense.grid, self.config.proposal.pre_nms_test
        index, _, valid = top_k_by_level(dense.logits.amax(-1), grid.over_image(image_sizes), grid, k)
        anchors, scores = boxes.take(grid.boxes, index), boxes.take(dense.logits, index).float().sigmoid()
        moved = predicted_boxes(boxes.take(dense.deltas, index), anchors, image_sizes)

        origins, refined = (each[:, :, None].expand(-1, -1, self.classes, -1) for each in (anchors, moved))
        first = {"anchors": dense.within_reach(image_sizes)} if from_anchors else {}
        return Trace(
            first | {"pre_nms_top_k": Survivors(moved, valid)},
            origins.flatten(1, 2),
            self.detection_layer(Detections.for_each_class(refined, scores, valid), image_sizes),
        )

    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        return Dense(grid, *self.towers(maps, grid))

    def dense_parts(self) -> list[nn.Module]:
        return [self.backbone, self.fpn, self.towers]

    @staticmethod
    def output_layers(config: Config) -> dict[str, OutputRows]:
        return {
            "towers.classify": OutputRows(True, True),
            "towers.regress": OutputRows(True, False, config.anchor_delta_weights),
        }
