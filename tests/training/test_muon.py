from types import SimpleNamespace

import pytest
import torch

from frcnn.models.build import build_detector
from frcnn.training.muon import Muon, orthogonalise
from frcnn.training.optimizer import make_optimizer, step_unless
from tests.helpers import RECIPE, tiny_config


def plain_newton_schulz(matrix):
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


@pytest.mark.parametrize("shape", [(16, 200), (40, 8), (24, 24)])
@pytest.mark.parametrize("rank", [2, 100])
def test_iterating_on_the_gram_matrix_gives_the_plain_iteration(shape, rank):
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    torch.testing.assert_close(orthogonalise(matrix), plain_newton_schulz(matrix), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16", 7)])
def test_products_that_round_their_inputs_do_not_inflate_the_update(precision, bits, monkeypatch):
    def rounded(x):
        mantissa, exponent = x.frexp()
        return torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1)

    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision=precision))
    monkeypatch.setattr("frcnn.training.muon.linear", lambda x, y: rounded(x) @ rounded(y).T)
    matrix = torch.randn(128, 2) @ torch.randn(2, 1152) + 0.1 * torch.randn(128, 1152)
    update, expected = orthogonalise(matrix, 3), 3 * plain_newton_schulz(matrix)
    assert torch.linalg.matrix_norm(update, 2) < 3 * 1.25
    assert (update - expected).norm() < 0.2 * expected.norm()


def test_a_closure_gives_the_gradient_of_the_step():
    weight, gradient = torch.zeros(4, 6).requires_grad_(), torch.randn(4, 6)
    Muon([{"params": [weight], "orthogonalise": True}], 1.0).step(lambda: weight.backward(gradient))
    torch.testing.assert_close(weight, -0.3 * 6**0.5 * plain_newton_schulz(gradient), atol=1e-3, rtol=0)


def test_matrices_take_muons_steps_and_the_rest_adamws():
    weight, bias = torch.randn(4, 3, 3, 3).requires_grad_(), torch.randn(4).requires_grad_()
    expected, momentum, plain_bias = weight.detach().clone(), 0, bias.detach().clone().requires_grad_()
    muon = Muon([{"params": [weight], "orthogonalise": True}, {"params": [bias]}], 0.1, weight_decay=0.2)
    adamw = torch.optim.AdamW([plain_bias], 0.1, weight_decay=0.2)
    for _ in range(3):
        gradient, bias.grad = torch.randn_like(weight), torch.randn(4)
        weight.grad, plain_bias.grad = gradient.clone(), bias.grad.clone()
        muon.step()
        adamw.step()
        momentum = 0.95 * momentum + gradient
        update = plain_newton_schulz((gradient + 0.95 * momentum).flatten(1)).view_as(weight)
        expected = expected * (1 - 0.1 * 0.2) - 0.1 * 0.3 * 27**0.5 * update
    torch.testing.assert_close((weight, bias), (expected, plain_bias), atol=1e-4, rtol=0)


def test_a_tall_matrix_is_orthogonalised_in_blocks_of_rows():
    weight, gradient = torch.zeros(300, 20).requires_grad_(), torch.randn(300, 20)
    weight.grad = gradient.clone()
    Muon([{"params": [weight], "orthogonalise": True}], 1.0).step()
    expected = [-0.3 * len(rows) ** 0.5 * plain_newton_schulz(rows) for rows in gradient.split(256)]
    torch.testing.assert_close(weight, torch.cat(expected), atol=1e-3, rtol=0)


def test_a_skipped_step_keeps_the_weights_and_the_momentum():
    weight = torch.randn(4, 6).requires_grad_()
    muon = Muon([{"params": [weight], "orthogonalise": True}], 0.1, fused=True)
    states = []
    for gradient, skip in ((torch.randn(4, 6), False), (torch.full((4, 6), torch.nan), True)):
        weight.grad = gradient
        step_unless(muon, torch.tensor(skip))
        states.append((weight.detach().clone(), muon.state[weight]["momentum"].clone()))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_step_reads_no_value():
    weight = torch.empty(4, 6, device="meta").requires_grad_()
    weight.grad = torch.empty_like(weight)
    muon = Muon([{"params": [weight], "orthogonalise": True}], 0.1)
    step_unless(muon, torch.empty((), dtype=torch.bool, device="meta"))
    assert "momentum" in muon.state[weight]


@pytest.mark.parametrize(
    ("overrides", "outputs"),
    [
        (RECIPE, ["rpn_head.predict", "roi_head.classify", "roi_head.regress", "roi_head.classify_backbone"]),
        (["model.detector=retinanet"], ["towers.classify", "towers.regress"]),
    ],
)
def test_every_new_matrix_but_the_output_layers_is_orthogonalised(overrides, outputs):
    config = tiny_config(*overrides, "train.optimizer=muon")
    model = build_detector(config, 3)
    groups = make_optimizer(model, config.train)[0].param_groups
    chosen = {parameter for group in groups if group["orthogonalise"] for parameter in group["params"]}
    rest = [name for name, each in model.named_parameters() if each.ndim > 1 and each not in chosen]
    assert {name for name in rest if not name.startswith("backbone.")} == {
        f"{each}.weight" for each in outputs
    }
    assert chosen.isdisjoint(model.backbone.parameters())
