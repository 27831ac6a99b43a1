import pytest
import torch
import torch.nn.functional as F
from torch import nn

from frcnn.models.fast_conv import use_fast_convs
from frcnn.ops.depthwise import depthwise_conv


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 5, 2, 9), (2, 40, 23, 14), (1, 16, 90, 170)])
@pytest.mark.parametrize("side", [5, 7])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 3e-5), (True, 2e-2)])
def test_matches_a_float64_convolution_in_values_and_gradients(shape, side, layout, bf16, tolerance):
    channels = shape[1]
    inputs = [torch.randn(shape), torch.randn(channels, 1, side, side), torch.randn(channels)]
    inputs[0], upstream = inputs[0].to(memory_format=layout), torch.randn(shape).to(memory_format=layout)

    def values_and_gradients(convolve, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        with torch.autocast("cpu", enabled=bf16):
            output = convolve(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]

    expected = values_and_gradients(
        lambda *leaves: F.conv2d(*leaves, padding=side // 2, groups=channels), torch.float64
    )
    got = values_and_gradients(depthwise_conv, torch.float32)
    assert got[0].dtype == (torch.bfloat16 if bf16 else torch.float32)
    for own, exact in zip(got, expected, strict=True):
        assert own.shape == exact.shape
        assert (own - exact).abs().max() < tolerance * exact.abs().max().clamp(min=1)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_kernels_gradient_has_the_strides_that_distributed_training_expects(layout):
    weight = torch.randn(4, 1, 7, 7).to(memory_format=layout).requires_grad_()
    (gradient,) = torch.autograd.grad(depthwise_conv(torch.randn(2, 4, 9, 9), weight, None).sum(), weight)
    assert gradient.stride() == weight.stride()


@pytest.mark.parametrize(
    ("options", "fast"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"kernel_size": 3, "padding": 1}, False),
        ({"kernel_size": 6}, False),
        ({"kernel_size": (7, 1), "padding": (3, 0)}, False),
        ({"padding": 2}, False),
        ({"padding_mode": "reflect"}, False),
        ({"stride": 2}, False),
        ({"groups": 4}, False),
        ({"out_channels": 16}, False),
        ({"dilation": 2}, False),
    ],
)
def test_only_the_convolutions_that_it_can_do_take_that_route(options, fast, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    conv = nn.Conv2d(
        **{"in_channels": 8, "out_channels": 8, "kernel_size": 7, "padding": 3, "groups": 8} | options
    )
    x = torch.randn(2, 8, 12, 10)
    expected = torch.autograd.grad(conv(x).relu_().sum(), list(conv.parameters()))
    use_fast_convs(conv)
    output = conv(x)
    assert ("Depthwise" in output.grad_fn.name()) == fast
    got = torch.autograd.grad(output.relu_().sum(), list(conv.parameters()))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-5)
