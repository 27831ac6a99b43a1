import pytest
import torch
import torch.nn.functional as F
from torch import nn

from frcnn.models.fast_conv import use_fast_convs
from frcnn.ops.winograd import winograd_conv


@pytest.mark.parametrize(
    "shape", [(1, 3, 1, 1), (5, 4, 7, 9), (2, 256, 70, 61), (3, 256, 8, 64), (2, 256, 72, 64)]
)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_matches_a_float64_convolution_in_values_and_gradients(shape, layout):
    inputs = [torch.randn(shape).to(memory_format=layout), torch.randn(6, shape[1], 3, 3), torch.randn(6)]
    upstream = torch.randn(shape[0], 6, *shape[2:])

    def values_and_gradients(convolve, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        output = convolve(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    expected = values_and_gradients(lambda *leaves: F.conv2d(*leaves, padding=1), torch.float64)
    for got, exact in zip(values_and_gradients(winograd_conv, torch.float32), expected, strict=True):
        assert (got - exact).abs().max() < 3e-5 * exact.abs().max()


@pytest.mark.parametrize(
    ("options", "fast"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"stride": 2}, False),
        ({"groups": 2}, False),
        ({"dilation": 2}, False),
    ],
)
def test_only_the_convolutions_that_it_can_do_take_that_route(options, fast):
    conv, x = nn.Conv2d(64, 64, 3, padding=1, **options), torch.randn(1, 64, 32, 32)
    expected = conv(x)
    use_fast_convs(conv)
    got = conv(x)
    assert ("Winograd" in got.grad_fn.name()) == fast
    torch.testing.assert_close(got.relu_(), expected.relu(), atol=1e-4, rtol=0)
