"""The last filter: from scored boxes to each image's detections.

B images, K candidates, each with one class and one score.
"""

from dataclasses import dataclass

from torch import Tensor

from frcnn import boxes
from frcnn.config.stages import Detection
from frcnn.ops.nms import nms
from frcnn.ops.top_k import top_k
from frcnn.stages.trace import Filtered
from frcnn.tensors import Detections

MIN_SIDE = 0.01  # a box clipped to a sliver is no detection


@dataclass(frozen=True)
class DetectionLayer:
    config: Detection

    def __call__(self, candidates: Detections, image_sizes: Tensor) -> Filtered:
        config = self.config
        clipped = boxes.clip(candidates.boxes, image_sizes)
        usable = candidates.valid & boxes.larger_than(clipped, MIN_SIDE)
        confident = usable & (candidates.scores > config.score_threshold)
        survives_nms = nms(clipped, candidates.scores, candidates.labels, confident, config.nms_iou)
        best, valid = top_k(candidates.scores, survives_nms, config.max_detections)
        detections = Detections(
            boxes.take(clipped, best),
            candidates.scores.gather(1, best),
            candidates.labels.gather(1, best),
            valid,
        )
        return Filtered(candidates._replace(boxes=clipped, valid=usable), confident, survives_nms, detections)
