import math

import numpy as np
import pytest
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config.anchors import Anchors
from frcnn.stages.anchor_target import usable_anchors
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from tests import references
from tests.helpers import ground_truth, random_boxes

GRID = grid_for_image(Anchors(strides=[8, 16], sizes=[13, 37], ratios=[0.6, 1.9]), 64, 96)


def distance(box, anchor):
    dx, dy, dw, dh = references.encode(anchor, box)
    return math.hypot(2 * dx, 2 * dy, dw, dh)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("border", [None, 3])
def test_agrees_with_a_loop_over_each_image(seed, border):
    rng, sizes = np.random.default_rng(seed), torch.tensor([[64, 96], [40, 50]])
    objects = [random_boxes(rng, count, 39, 49) + torch.rand(count, 1) for count in (7, seed % 3)]
    crowds = [torch.tensor([[50.0, 0, 96, 64]]), torch.zeros(0, 4)]
    logits = torch.randn(2, len(GRID.boxes))
    layer = NearestAnchorTargetLayer(nearest=4, samples=64, border=border)

    got = layer(
        GRID._replace(objectness=logits), ground_truth(objects, ignored=crowds), sizes, torch.arange(2)
    )

    anchors = GRID.boxes.tolist()
    for image, own in enumerate(objects):
        usable = usable_anchors(GRID, sizes, border)[image].nonzero()[:, 0].tolist()
        claims = [
            claim
            for box in own.tolist()
            for claim in sorted((distance(box, anchors[i]), i, box) for i in usable)[:4]
        ]
        expected = {index: box for _, index, box in sorted(claims, reverse=True)}  # the nearest object wins
        positive, negative = got.positive[image], got.valid[image] & ~got.positive[image]
        found = zip(
            got.indices[image, positive].tolist(), got.gt_boxes[image, positive].tolist(), strict=True
        )
        assert dict(found) == expected
        free = [
            i
            for i in usable
            if i not in expected
            and all(
                references.shared_area(anchors[i], c) <= references.area(anchors[i]) / 2
                for c in crowds[image]
            )
        ]
        assert got.indices[image, negative].tolist() == sorted(free, key=lambda i: -logits[image, i])[:32]


def test_every_object_is_sampled_however_small_and_however_crowded_the_image():
    corners = torch.cartesian_prod(torch.arange(3.0, 90, 16), torch.arange(3.0, 60, 16))
    specks = torch.cat([corners, corners + 1.5], dim=1)
    layer = NearestAnchorTargetLayer(nearest=9, samples=2 * len(specks))
    logits, sizes = torch.zeros(1, len(GRID.boxes)), torch.tensor([[64, 96]])
    got = layer(GRID._replace(objectness=logits), ground_truth([specks]), sizes, torch.tensor([5]))
    assert got.gt_matched["sampled_for_the_RPN"].all()
    assert sorted(got.gt_boxes[got.positive].tolist()) == sorted(specks.tolist())
