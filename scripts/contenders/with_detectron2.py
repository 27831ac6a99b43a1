"""Detectron2's FPN Faster R-CNN, with the same network and sample counts as the other frameworks."""

import re
from typing import Any

import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from scripts.contenders.task import BACKGROUND_BIAS, PeerTrainer, Task


class Contender:
    def __init__(self, task: Task) -> None:
        config = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
        depth = int(task.backbone.removeprefix("resnet"))
        changes = {
            "DEVICE": task.device,
            "PIXEL_STD": [58.395, 57.12, 57.375],
            "RESNETS.DEPTH": depth,
            "RESNETS.RES2_OUT_CHANNELS": 256 if depth == 50 else 64,
            "RESNETS.STRIDE_IN_1X1": False,
            "RPN.POST_NMS_TOPK_TRAIN": 2000,
            "ROI_HEADS.NUM_CLASSES": task.classes,
            "ROI_HEADS.BATCH_SIZE_PER_IMAGE": task.rois,
            "ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
        }
        config.merge_from_list([word for key, value in changes.items() for word in (f"MODEL.{key}", value)])
        self.model = build_model(config)
        weights = {_own_name(key): tensor for key, tensor in task.weights.items() if "num_batches" not in key}
        self.model.backbone.bottom_up.load_state_dict(weights)
        self.model.roi_heads.box_predictor.cls_score.bias.data[-1] = BACKGROUND_BIAS
        self.task, self.trainer = task, PeerTrainer(self.model, task)

    def train(self) -> None:
        with EventStorage():
            self.trainer.step(lambda: self.model(self._inputs()))

    def infer(self) -> None:
        with torch.no_grad(), self.task.autocast():
            self.model.eval()(self._inputs())

    def _inputs(self) -> list[dict[str, Any]]:
        return [
            {
                "image": image,
                "instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=labels),
            }
            for image, boxes, labels in zip(self.task.images, self.task.boxes, self.task.labels, strict=True)
        ]


def _own_name(key: str) -> str:
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return (
        re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", key)
        if "layer" in key
        else f"stem.{key}"
    )
