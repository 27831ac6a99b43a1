import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from frcnn.ops.nms import nms, sorted_nms, suppress
from tests import references
from tests.helpers import ROOT, random_boxes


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


def test_sorted_nms_falls_back_where_the_kernels_cannot_run():
    counts, rng = [40, 1, 25], np.random.default_rng(0)
    boxes, valid = torch.stack([random_boxes(rng, 66, 20, 30) for _ in range(2)]), torch.rand(2, 66) < 0.9
    groups = torch.arange(3).repeat_interleave(torch.tensor(counts)).expand(2, -1)
    expected = nms(boxes, -torch.arange(66).expand(2, -1), groups, valid, 0.4)
    assert 6 < expected.sum() < valid.sum()
    assert torch.equal(sorted_nms(boxes, valid, counts, 0.4), expected)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_gpu_kernels_pass_their_check_in_tritons_interpreter():
    program = "import torch; from frcnn.ops.nms import _kernels; assert _kernels(torch.device('cpu'), 256)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)
