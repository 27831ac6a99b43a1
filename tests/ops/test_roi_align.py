import math

import numpy as np
import pytest
import torch
import torchvision

from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import make_table
from tests.helpers import random_boxes

BORDER_CASES = [
    [0, 0, 400, 300],
    [-30, -20, 50, 40],
    [380, 280, 470, 333],
    [-300, -300, 900, 700],
    [500, 400, 600, 450],
    [-90, -90, -50, -50],
    [399, 0, 400, 300],
    [10, 10, 10.5, 10.2],
    [7, 7, 7, 7],
    [0, 0, 112, 112],
    [0, 0, 224, 224],
]


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (16,)])
@pytest.mark.parametrize(
    ("bins", "samples", "aligned"), [(7, 2, True), (7, 2, False), (3, 1, True), (4, 3, False)]
)
def test_matches_torchvision_in_values_and_gradients(strides, bins, samples, aligned):
    rng = np.random.default_rng(bins)
    maps = {s: torch.randn(2, 5, math.ceil(300 / s), math.ceil(400 / s), requires_grad=True) for s in strides}
    rois = torch.stack(
        [torch.cat([random_boxes(rng, 30, 400, 500) - 41.37, torch.tensor(BORDER_CASES)]) for _ in range(2)]
    )

    got = roi_align(make_table(maps), rois, strides, bins, samples, aligned)

    def one(image, box):
        size = math.sqrt((box[2] - box[0]) * (box[3] - box[1]))
        stride = 2 ** math.floor(4 + math.log2(max(size, 1) / 224) + 1e-6)
        stride = min(max(stride, strides[0]), strides[-1])
        pooled = torchvision.ops.roi_align(
            maps[stride][image][None], [box[None]], bins, 1 / stride, samples, aligned
        )
        return pooled[0].permute(1, 2, 0)

    expected = torch.stack([torch.stack([one(image, box) for box in rois[image]]) for image in range(2)])
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    upstream = torch.randn_like(got)
    torch.testing.assert_close(
        torch.autograd.grad(got, list(maps.values()), upstream),
        torch.autograd.grad(expected, list(maps.values()), upstream),
        atol=1e-4,
        rtol=1e-5,
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("aligned", [True, False])
def test_a_roi_that_is_not_finite_stays_inside_the_table_and_leaves_the_others_alone(value, aligned):
    table = make_table({stride: torch.randn(1, 3, 64 // stride, 64 // stride) for stride in (4, 8)})
    good = torch.tensor([5.0, 6, 40, 30])
    broken_corners = torch.cartesian_prod(*[torch.tensor([False, True])] * 4)  # the first RoI has none
    got = roi_align(table, torch.where(broken_corners, value, good)[None], (4, 8), 2, 2, aligned)
    assert torch.equal(got[:, :1], roi_align(table, good[None, None], (4, 8), 2, 2, aligned))
