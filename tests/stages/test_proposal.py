import numpy as np
import pytest
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config.anchors import Anchors
from frcnn.stages.proposal import ProposalLayer
from tests import references

ANCHORS = Anchors(strides=[8, 16], sizes=[16, 40])


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_a_loop_over_each_image(seed):
    rng = np.random.default_rng(seed)
    grid, sizes = grid_for_image(ANCHORS, 64, 96), [(64, 96), (33, 90), (60, 9)]
    logits = torch.randn(3, len(grid.boxes))
    if seed % 2:
        logits = logits.round()  # many ties
    deltas = torch.randn(3, len(grid.boxes), 4) * rng.choice([0.1, 0.5, 3])
    pre, post, min_size = int(rng.choice([5, 60, 999])), int(rng.choice([8, 999])), rng.choice([0.001, 6])
    training = bool(seed % 3)
    phase = "train" if training else "test"
    layer = ProposalLayer(
        **{f"pre_nms_{phase}": pre, f"post_nms_{phase}": post}, min_size=min_size, nms_iou=0.55
    )

    got = layer(logits, deltas, grid, torch.tensor(sizes), training=training)

    for image, size in enumerate(sizes):
        expected = references.proposals(
            logits[image].tolist(), deltas[image].tolist(), grid, size, pre, min_size, 0.55, post
        )
        valid = got.valid[image]
        assert got.objectness[image][valid].logit().tolist() == pytest.approx(
            [s for s, _ in expected], abs=1e-4
        )
        np.testing.assert_allclose(
            got.boxes[image][valid], np.reshape([box for _, box in expected], (-1, 4)), atol=1e-3
        )
        assert got.stats["after_post_nms_top_k"][image] == len(expected)


def test_anchors_over_the_padding_never_propose():
    grid = grid_for_image(Anchors(strides=[16], sizes=[64], ratios=[1]), 32, 64)
    logits = torch.tensor([[0.0, 1, 9, 9, 2, 3, 9, 9]])
    got = ProposalLayer(nms_iou=1)(
        logits, torch.zeros(1, 8, 4), grid, torch.tensor([[32, 32]]), training=False
    )
    assert got.anchors[got.valid].tolist() == [5, 4, 1, 0]


def test_half_precision_predictions_of_large_boxes_are_still_suppressed():
    grid = grid_for_image(Anchors(strides=[16], sizes=[600], ratios=[1], center_offset=1), 32, 32)
    deltas = torch.tensor([0.5, 0.5, 0, 0]).half().repeat(1, 4, 1)
    got = ProposalLayer()(torch.zeros(1, 4).half(), deltas, grid, torch.tensor([[900, 900]]), training=False)
    assert got.valid.sum() == 1


def test_nan_predictions_give_no_proposal_and_no_nan_box():
    grid = grid_for_image(ANCHORS, 32, 32)
    deltas = torch.full((1, len(grid.boxes), 4), torch.nan)
    got = ProposalLayer()(deltas[..., 0], deltas, grid, torch.tensor([[32, 32]]), training=True)
    assert not got.valid.any()
    assert got.boxes.isfinite().all()
