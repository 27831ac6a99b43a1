import math

import numpy as np
import torch
from torchvision.ops import box_iou

from frcnn.structures import boxes
from frcnn.structures.box_coder import DeltaCoder
from tests.helpers import random_boxes


def test_iou_matches_torchvision():
    rng = np.random.default_rng(0)
    a, b = random_boxes(rng, 30, 500, 500), random_boxes(rng, 40, 500, 500)
    torch.testing.assert_close(boxes.iou(a, b), box_iou(a, b))


def test_an_empty_box_overlaps_nothing_even_itself():
    assert boxes.iou(torch.zeros(1, 4), torch.zeros(1, 4)).item() == 0


def test_encode_by_hand():
    deltas = DeltaCoder((10, 10, 5, 5)).encode(
        torch.tensor([10.0, 0, 50, 10]), torch.tensor([0.0, 0, 20, 20])
    )
    torch.testing.assert_close(deltas, torch.tensor([10.0, -2.5, 5 * math.log(2), -5 * math.log(2)]))


def test_decode_undoes_encode():
    rng = np.random.default_rng(1)
    a, b = random_boxes(rng, 50, 400, 400, step=10), random_boxes(rng, 50, 400, 400, step=10)
    coder = DeltaCoder((10, 10, 5, 5))
    torch.testing.assert_close(coder.decode(coder.encode(a, b), b), a, atol=1e-3, rtol=0)


def test_decode_caps_the_size_and_stays_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        box = DeltaCoder().decode(torch.tensor([0, 0, 99, 99]).half(), torch.tensor([-8.0, -8, 8, 8]))
    torch.testing.assert_close(box, torch.tensor([-500.0, -500, 500, 500]))


def test_each_image_is_clipped_to_its_own_size():
    clipped = boxes.clip(torch.tensor([[[-5.0, -5, 90, 90]]] * 2), torch.tensor([[20, 30], [100, 50]]))
    assert clipped.tolist() == [[[0, 0, 30, 20]], [[0, 0, 50, 90]]]
