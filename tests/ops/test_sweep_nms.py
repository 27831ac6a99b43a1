import numpy as np
import pytest
import torch
import torchvision

from frcnn.ops import sweep_nms as module
from tests.helpers import random_boxes


@pytest.fixture
def expected(monkeypatch):
    """torchvision's NMS, to which the sweep can then not give way."""
    plain = torchvision.ops.nms
    monkeypatch.setattr(module, "MIN_BOXES", 1)
    monkeypatch.setattr(module, "MAX_SHARE", 1000)
    monkeypatch.delattr(torchvision.ops, "nms")
    return lambda *arguments: sorted(plain(*arguments).tolist())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 0.7, 1])
@pytest.mark.parametrize("count", [1, 600])
def test_keeps_torchvisions_boxes_with_ties_and_empty_boxes(seed, threshold, count, expected):
    boxes = random_boxes(np.random.default_rng(seed), count, 40, 60, step=4).float() - 10
    boxes += torch.rand(count, 4) * (seed % 2)
    boxes[::17, 3] = boxes[::17, 1]
    scores = torch.rand(count).round(decimals=1)
    assert sorted(module.sweep_nms(boxes, scores, threshold).tolist()) == expected(boxes, scores, threshold)


def test_a_suppressed_box_suppresses_no_other_along_a_chain(expected):
    boxes, scores = torch.tensor([0.0, 0, 10, 10]) + torch.arange(50.0)[:, None], -torch.arange(50.0)
    assert module.sweep_nms(boxes, scores, 0.6).tolist() == expected(boxes, scores, 0.6) == [*range(0, 50, 2)]
