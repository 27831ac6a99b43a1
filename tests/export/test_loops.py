"""The operators that are ONNX loops, against plain references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from frcnn.export import loops
from frcnn.inference.runtimes import RUNTIMES
from frcnn.ops.winograd import INPUT, KERNEL, OUTPUT
from tests.export.operators import in_runtime

pytestmark = pytest.mark.parametrize("runtime", RUNTIMES)


def test_winograd_is_a_convolution_at_any_size(runtime):
    to_input, to_kernel, to_output = (np.float32(np.kron(each, each)) for each in (INPUT, KERNEL, OUTPUT))
    weight, bias, convolve = torch.randn(7, 5, 3, 3), torch.randn(7), None
    kernels = (to_kernel @ weight.permute(2, 3, 1, 0).reshape(9, -1).numpy()).reshape(36, 5, 7)
    constants = to_input, kernels, to_output, bias.numpy(), np.array([-1, 5]), np.array([-1, 7])
    for shape in ((2, 45, 38), (1, 1, 1), (1, 8, 3)):
        x = torch.randn(*shape, 5)
        convolve = convolve or in_runtime(loops.winograd_conv, runtime, x.numpy(), *constants)
        expected = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)
        np.testing.assert_allclose(convolve(x.numpy(), *constants)[0], expected, atol=1e-3)


def test_weighted_sums_need_not_fill_their_last_block(runtime):
    rng, add_up = np.random.default_rng(0), None
    values = rng.random((50, 6), np.float32)
    for count in (23, 1, 10):
        index, weights = rng.integers(50, size=(count, 4)), rng.random((count, 4), np.float32)
        inputs = values, index, weights, np.array([5])
        add_up = add_up or in_runtime(loops.weighted_sums, runtime, *inputs)
        np.testing.assert_allclose(add_up(*inputs)[0], (values[index] * weights[..., None]).sum(1), atol=1e-5)


def test_greedy_survivors_are_those_of_the_usual_loop(runtime):
    rng = np.random.default_rng(0)
    chain, tangle = np.eye(30, k=-1), np.tril(rng.random((30, 30)) < 0.1, k=-1)
    yields_to, valid = np.float32([chain, tangle]), np.float32([np.ones(30), rng.random(30) < 0.8])
    expected = valid.copy()
    for box in range(30):
        expected[:, box] *= ~(yields_to[:, box] * expected).any(axis=1)
    (survives,) = in_runtime(loops.greedy_survivors, runtime, yields_to, valid)(yields_to, valid)
    assert survives.tolist() == expected.tolist()
