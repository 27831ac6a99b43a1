"""torchvision's Faster R-CNN or Mask R-CNN, whose default thresholds and counts are frcnn's."""

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from scripts.contenders.task import BACKGROUND_BIAS, PeerTrainer, Task, ellipses


class Contender:
    def __init__(self, task: Task) -> None:
        backbone = resnet_fpn_backbone(backbone_name=task.backbone, weights=None, trainable_layers=3)
        backbone.body.load_state_dict(task.weights)
        short, long = sorted(task.images.shape[2:])
        self.model = (MaskRCNN if task.with_masks else FasterRCNN)(
            backbone, task.classes + 1, min_size=short, max_size=long, box_batch_size_per_image=task.rois
        )
        self.model.roi_heads.box_predictor.cls_score.bias.data[0] = BACKGROUND_BIAS
        self.task, self.trainer = task, PeerTrainer(self.model, task)
        self.masks = task.pinned(ellipses(task.boxes, *task.images.shape[2:])) if task.with_masks else None

    def train(self) -> None:
        boxes, labels = self.task.boxes.to(self.task.device), self.task.labels.to(self.task.device) + 1
        targets = [{"boxes": own, "labels": named} for own, named in zip(boxes, labels, strict=True)]
        if self.masks is not None:
            for target, masks in zip(targets, self.masks, strict=True):
                target["masks"] = masks.to(self.task.device, non_blocking=True)
        self.trainer.step(lambda: self.model(self._images(), targets))

    def infer(self) -> None:
        with torch.no_grad(), self.task.autocast():
            self.model.eval()(self._images())

    def _images(self) -> list[Tensor]:
        return list(self.task.images.to(self.task.device, non_blocking=True) / 255)
