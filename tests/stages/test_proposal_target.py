from collections import Counter

import numpy as np
import pytest
import torch

from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetLayer
from tests import references
from tests.helpers import ground_truth, random_boxes


@pytest.mark.parametrize("seed", range(16))
def test_agrees_with_a_loop_over_each_image(seed):
    rng = np.random.default_rng(seed)
    sizes, step = [(64, 96), (40, 48), (64, 24)], rng.choice([1, 8])
    objects = [random_boxes(rng, rng.choice([0, 1, 12]), *size, step) for size in sizes]
    labels = [torch.tensor(rng.integers(0, 5, len(own))) for own in objects]
    ignored = [random_boxes(rng, rng.integers(2), *size) for size in sizes]
    proposals = torch.stack([random_boxes(rng, 80, *size, step) for size in sizes])
    usable = torch.arange(80) < torch.tensor([[80], [30], [0]])
    config = ProposalTargetLayer(
        samples=rng.choice([12, 512]), negative_iou=rng.choice([0.3, 0.5]), add_ground_truth=seed % 4 > 0
    )

    given = Proposals(proposals, None, usable, torch.arange(80).expand(3, -1), None, None)
    got = config(given, ground_truth(objects, labels, ignored), torch.arange(3)).targets

    for image in range(3):
        own = objects[image].tolist()
        boxes = proposals[image][usable[image]].tolist() + (own if config.add_ground_truth else [])
        positive, negative = references.labels(
            boxes, range(len(boxes)), own, ignored[image].tolist(), config, False
        )
        foreground = got.classes[image] > 0
        drawn = [tuple(box) for box in got.rois[image][foreground].tolist()]
        background = [tuple(box) for box in got.rois[image][got.valid[image] & ~foreground].tolist()]

        assert Counter(drawn) <= Counter(tuple(boxes[i]) for i in positive)
        assert Counter(background) <= Counter(tuple(boxes[i]) for i in negative)
        assert len(drawn) == min(len(positive), config.samples // 4)
        assert len(background) == min(len(negative), config.samples - len(drawn))
        owners = [positive[boxes.index(list(box))] for box in drawn]
        assert got.classes[image][foreground].tolist() == [labels[image][g] + 1 for g in owners]
        assert got.gt_boxes[image][foreground].tolist() == [own[g] for g in owners]


def test_the_order_of_the_proposals_does_not_change_the_sample():
    rng = np.random.default_rng(0)
    boxes, gt = random_boxes(rng, 80, 64, 64)[None], ground_truth([random_boxes(rng, 5, 64, 64)])
    layer, valid = (
        ProposalTargetLayer(samples=12),
        torch.ones(1, 80, dtype=torch.bool),
    )
    first, second = (
        layer(
            Proposals(boxes[:, order], None, valid, order[None], None, None), gt, torch.tensor([3])
        ).targets.rois
        for order in (torch.arange(80), torch.randperm(80))
    )
    assert torch.equal(first, second)


def test_jittered_copies_lie_around_their_object_whatever_the_padding():
    box, layer = (
        torch.tensor([[100.0, 100, 200, 120]]),
        ProposalTargetLayer(samples=1000, jittered_copies=200),
    )

    def rois(*objects):
        none = torch.zeros(len(objects), 1, dtype=torch.long)
        proposals = Proposals(torch.zeros(len(objects), 1, 4), None, none > 0, none, None, None)
        targets = layer(proposals, ground_truth(objects), torch.full((len(objects),), 7)).targets
        return targets.rois[0, targets.valid[0]]

    moves = (rois(box) - box) / torch.tensor([100, 20, 100, 20])
    assert len(moves.unique(dim=0)) == 201
    assert torch.cat([moves.amax(0), -moves.amin(0)]).tolist() == pytest.approx([0.195] * 8, abs=0.006)
    assert torch.equal(rois(box), rois(box, box.repeat(5, 1)))
