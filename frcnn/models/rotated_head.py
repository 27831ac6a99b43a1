"""The RoI head for rotated boxes, after RoI Transformer (Ding et al., 2019).

The proposals are upright. The first pass predicts a rotated box for each, and every further pass pools
from the rotated box of the pass before. RoIs are matched to objects by their upright bounds.
"""

from typing import Any

from torch import Tensor

from frcnn.models.cascade import CascadeHead
from frcnn.models.roi_head import Candidates
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import RoiTargets
from frcnn.structures import boxes, rotated
from frcnn.structures.padded import PaddedInstances
from frcnn.structures.rotated_coder import NUM_DELTAS, from_corners, to_corners


class RotatedHead(CascadeHead):
    """A cascade whose refined boxes are `x1, y1, x2, y2, angle`. Its box coder is a `RotatedCoder`."""

    def __init__(self, *arguments: Any, **box_head: Any) -> None:
        super().__init__(*arguments, **box_head, num_deltas=NUM_DELTAS)

    def with_target_boxes(self, targets: RoiTargets, gt: PaddedInstances) -> RoiTargets:
        return targets._replace(gt_boxes=boxes.take(from_corners(gt.corners), targets.object_index))

    def paired_iou(self, predicted: Tensor, gt_boxes: Tensor) -> Tensor:
        return rotated.paired_iou(to_corners(predicted), to_corners(gt_boxes))

    def upright(self, rois: Tensor) -> Tensor:
        return rotated.bounds(to_corners(rois))

    def clip(self, rois: Tensor, image_sizes: Tensor) -> Tensor:
        return rois  # cutting a rotated box at the image's edge would leave no rectangle

    def candidates(self, proposals: Proposals, refined: Tensor, scores: Tensor) -> Candidates:
        corners = to_corners(refined)
        upright = Candidates.of(proposals, rotated.bounds(corners), scores)
        corners = corners.expand(*scores.shape, 4, 2).flatten(1, 2)
        return upright._replace(detections=upright.detections.replace(corners=corners))
