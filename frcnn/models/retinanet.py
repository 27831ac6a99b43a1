"""RetinaNet (Lin et al., 2017): a one-stage detector, which detects directly from the anchors."""

from typing import Any

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.models.detector import Detector
from frcnn.models.losses import Losses, nan_unless_finite
from frcnn.models.matching import Dense
from frcnn.models.towers import Towers
from frcnn.ops.top_k import top_k_in_spans
from frcnn.stages.proposal import predicted_boxes
from frcnn.stages.trace import Survivors, Trace
from frcnn.structures import boxes
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances


class RetinaNet(Detector):
    def __init__(self, towers: Towers, pre_nms_top_k: int, **detector: Any) -> None:
        """At inference, only the `pre_nms_top_k` best anchors of each pyramid level are decoded."""
        super().__init__(**detector)
        self.towers, self.pre_nms_top_k = towers, pre_nms_top_k

    def losses(self, batch: Batch, num_objects: Tensor) -> Losses:
        dense = self.at_anchors(*self.features(batch.images, batch.sizes))
        losses = self.matching(dense, batch, num_objects)
        return losses._replace(terms=nan_unless_finite(losses.terms, dense.logits, dense.deltas))

    @torch.no_grad()
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        dense = self.at_anchors(*self.features(images, image_sizes))
        grid, k = dense.grid, self.pre_nms_top_k
        index, valid = top_k_in_spans(dense.logits.amax(-1), grid.over_image(image_sizes), k, grid.spans())
        anchors, scores = boxes.take(grid.boxes, index), boxes.take(dense.logits, index).float().sigmoid()
        moved = predicted_boxes(boxes.take(dense.deltas, index), anchors, image_sizes, self.anchor_coder)

        origins, refined = (
            each[:, :, None].expand(-1, -1, self.num_classes, -1) for each in (anchors, moved)
        )
        first = {"anchors": dense.anchors_and_boxes(image_sizes, self.anchor_coder)} if from_anchors else {}
        return Trace(
            first | {"pre_nms_top_k": Survivors(moved, valid)},
            origins.flatten(1, 2),
            self.detection_layer(PaddedInstances.for_each_class(refined, scores, valid), image_sizes),
        )

    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        return Dense(grid, *self.towers(maps, grid))
