from itertools import permutations

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from frcnn.ops.gather import RowTable

ROWS = 200


def reads(*counts):
    """Return an index and weights for each count of sums. Many taps share a row."""
    return [(torch.randint(3, 17, (count, 6)), torch.randn(count, 6)) for count in counts]


def plain_sum(values, index, weights):
    return (values[index] * weights[..., None]).sum(-2)


@pytest.mark.parametrize("counts", [(4,), *permutations((2, 5, 90))])
def test_values_and_gradients_match_plain_indexing(counts):
    values, given = torch.randn(ROWS, 3, requires_grad=True), reads(*counts)
    table = RowTable(values)
    got = torch.cat([table.weighted_sum(*read) for read in given])
    expected = torch.cat([plain_sum(values, *read) for read in given])
    torch.testing.assert_close(got, expected)
    upstream = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(each, values, upstream) for each in (got, expected)))


@pytest.mark.parametrize("used", [0, 2])
def test_reads_that_are_unused_or_have_no_gradient_do_not_affect_the_others(used):
    values, given = torch.randn(ROWS, 3, requires_grad=True), reads(2, 3, 4)
    table, sums = RowTable(values), []
    for number, read in enumerate(given):
        with torch.set_grad_enabled(number != 1):
            sums.append(table.weighted_sum(*read))
    pair = (sums[used], plain_sum(values, *given[used]))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum() + values.sum(), values) for each in pair))


def test_a_small_read_makes_no_gradient_of_the_tables_size():
    values, made = torch.randn(ROWS, 3, requires_grad=True), set()
    table = RowTable(values)
    loss = sum(table.weighted_sum(*read).sum() for read in reads(2, 3, 90))

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            first = result[0] if isinstance(result, tuple) else result
            made.update([first] if first.shape == values.shape else [])
            return result

    with Recorder():
        torch.autograd.grad(loss, values)
    assert len({tensor.data_ptr() for tensor in made}) == 1
