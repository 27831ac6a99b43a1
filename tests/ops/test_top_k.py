import pytest
import torch

from frcnn.ops.top_k import top_k, top_k_in_spans


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [1, 40, 999])
def test_matches_a_stable_sort(dtype, k):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 0.0]).expand(3, -1)
    scores = torch.cat([special, (torch.randn(3, 200) * 4).round() / 3], dim=1).to(dtype)
    eligible = torch.rand(scores.shape) < torch.tensor([[1.0], [0.5], [0.0]])
    index, valid = top_k(scores, eligible, k)
    for row, values in enumerate(scores.tolist()):
        candidates = [i for i, value in enumerate(values) if eligible[row, i] and value == value]
        assert index[row][valid[row]].tolist() == sorted(candidates, key=lambda i: -values[i])[:k]


def test_the_top_k_in_spans_by_hand():
    scores, spans = torch.tensor([[1, 3, 3, torch.nan, 9, 2, 5]]), [slice(0, 3), slice(3, 6), slice(6, 7)]
    index, valid = top_k_in_spans(scores, scores != 9, 2, spans)
    assert (index[valid].tolist(), valid.tolist()) == ([1, 2, 5, 6], [[True, True, True, False, True]])
