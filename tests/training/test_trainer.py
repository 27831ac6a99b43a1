import math

import pytest
import torch
from torch.utils._pytree import tree_map

from frcnn.config.train import Train
from frcnn.models.build import build_detector
from frcnn.training.optimizer import learning_rate
from frcnn.training.trainer import SKIPPED, Trainer
from frcnn.utils.runtime import Runtime
from tests.helpers import random_batch, tiny_config


def trainer(*overrides):
    torch.manual_seed(0)
    config = tiny_config("model.backbone=test_convnext", *overrides)  # no BatchNorm, which joins the images
    return Trainer(build_detector(config, 3), config, Runtime(torch.device("cpu"), "fp32"), total_steps=2)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_warm_up_and_step_decay_by_hand():
    config = Train(lr=1, warmup_steps=4, schedule="step", decay_at=[0.5, 0.9])
    rates = [learning_rate(config, step, 100) for step in (0, 1, 3, 49, 50, 89, 90)]
    assert rates == pytest.approx([0.25, 0.5, 1, 1, 0.1, 0.1, 0.01])


def test_cosine_decay_and_a_warm_up_cut_to_a_short_run():
    config = Train(batch_size=16, warmup_steps=500)
    assert learning_rate(config, 25, 100) == pytest.approx(0.02 * (1 + math.sqrt(0.5)) / 2)
    assert learning_rate(config, 50, 100) == pytest.approx(0.01)


def test_the_linear_schedule_holds_the_peak_and_then_falls_to_zero():
    config = Train(lr=0.7, warmup_steps=10, schedule="linear")
    rates = [learning_rate(config, step, 100) for step in (4, 10, 30, 65, 99)]
    assert rates == pytest.approx([0.35, 0.7, 0.7, 0.35, 0.01])


def test_accumulation_takes_the_whole_batchs_step():
    batch, whole, parts = random_batch(objects=(5, 0)), trainer(), trainer("train.accumulate=2")
    expected = whole.step([batch])
    got = parts.step([tree_map(lambda tensor, i=i: tensor[i : i + 1], batch) for i in range(2)])
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*([p.grad for p in each.model.parameters()] for each in (parts, whole)))


def test_clipping_bounds_the_step():
    clipped = trainer("train.lr=1", "train.clip_norm=0.01", "train.weight_decay=0")
    before = weights(clipped.model)
    clipped.step([random_batch()])
    assert (weights(clipped.model) - before).norm().item() == pytest.approx(0.01, rel=1e-2)


def test_adamw_moves_a_weight_by_about_the_rate():
    adam = trainer("train.optimizer=adamw", "train.lr=0.001", "train.weight_decay=0")
    before = weights(adam.model)
    adam.step([random_batch()])
    assert (weights(adam.model) - before).abs().max().item() == pytest.approx(0.001, rel=1e-2)


def test_the_product_is_the_moving_average():
    averaged = trainer("train.ema=0.05", "train.lr=0.1")
    averaged.step([random_batch()])
    first = weights(averaged.model)
    averaged.step([random_batch(1)])
    torch.testing.assert_close(weights(averaged.saved_model), 0.05 * first + 0.95 * weights(averaged.model))
    assert not torch.allclose(weights(averaged.saved_model), weights(averaged.model))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_step_that_is_not_finite_changes_nothing_even_as_the_first(optimizer):
    good = random_batch()
    bad = good._replace(images=good.images * torch.nan)
    options = [
        "model.backbone=test_resnet",
        f"train.optimizer={optimizer}",
        "train.schedule=step",
        "train.decay_at=[]",
    ]
    skipping, plain = trainer(*options), trainer(*options)
    assert [skipping.step([batch])[SKIPPED] for batch in (bad, good)] == [1, 0]
    plain.step([good])
    torch.testing.assert_close(skipping.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


def test_fp16_overflow_is_routine_until_the_scale_has_run_out():
    config = tiny_config()
    model = build_detector(config, 3)
    scaled, batch = (
        Trainer(model, config, Runtime(torch.device("cpu"), "fp16"), 9),
        random_batch(),
    )
    scaled.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    before = weights(model)
    assert scaled.step([batch])[SKIPPED] == 0
    after = weights(model)
    model.rpn_head.predict.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert [scaled.step([batch])[SKIPPED] for _ in range(3)] == [0, 0, 1]
    assert torch.equal(weights(model), after) and not torch.equal(after, before)
