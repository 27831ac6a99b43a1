"""Masks and rotated boxes, from a folder of labels to the predictions."""

import json

import numpy as np
import torch
from PIL import Image

import frcnn
from frcnn.structures import rotated


def test_masks_are_learnt(trained_masks):
    metrics = json.loads(trained_masks.metrics.read_text())
    assert metrics["mask_ap50"] > 0.8 and metrics["mask_ap"] > 0.4, metrics


def test_rotated_boxes_are_learnt_and_turn_with_the_image(trained_rotated):
    metrics = json.loads(trained_rotated.metrics.read_text())
    assert metrics["rotated_ap50"] > 0.8, metrics
    detector, ious = frcnn.load(trained_rotated.path), []
    for path in sorted((trained_rotated.path.parents[1] / "data").rglob("val*.png")):
        image = np.array(Image.open(path))
        plain, turned = (detector(each)[:2].corners for each in (image, np.rot90(image).copy()))
        turned_back = np.stack([image.shape[1] - turned[..., 1], turned[..., 0]], -1)
        ious += rotated.iou(torch.tensor(plain), torch.tensor(turned_back)).amax(1).tolist()
    assert len(ious) == 8 and np.median(ious) > 0.6, ious
