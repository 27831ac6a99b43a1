import numpy as np
import pytest
import torch

from frcnn.ops.nms import suppress
from tests import references
from tests.helpers import random_boxes


@pytest.mark.parametrize("boxes_per_call", [0, 70, 1 << 15])
@pytest.mark.parametrize("share_valid", [0, 0.1, 0.9])
def test_any_packing_of_groups_into_calls_agrees_with_a_plain_loop(boxes_per_call, share_valid):
    rng = np.random.default_rng(0)
    boxes = torch.stack([random_boxes(rng, 120, 64, 64, step=4) - 10 for _ in range(3)])
    scores, groups, valid = (
        torch.rand(3, 120).round(decimals=1),
        torch.randint(4, (3, 120)),
        torch.rand(3, 120) < share_valid,
    )

    keep = suppress(boxes, scores, groups, valid, 0.41, boxes_per_call)

    for image in range(3):
        rows = [(scores[image, i].item(), boxes[image, i].tolist(), i) for i in range(120) if valid[image, i]]
        by_group = ([row for row in rows if groups[image, row[2]] == group] for group in range(4))
        expected = sorted(row[2] for own in by_group for row in references.nms(own, 0.41))
        assert keep[image].nonzero()[:, 0].tolist() == expected
