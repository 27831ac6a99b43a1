import json
import re

import pytest

from frcnn.config import load_config, override_config
from frcnn.training.callbacks import divergence
from frcnn.training.loop import train
from frcnn.training.trainer import SKIPPED, TOTAL, Trainer
from frcnn.utils.errors import UserError
from tests.helpers import tiny_config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=1e30", "train.clip_norm=null", "train.steps=40"], "were not finite"),
        (["train.lr=10", "train.steps=40"], "8 of the steps .* times the first loss"),
        (["train.lr=10", "train.steps=4"], "exploded"),
        (["train.lr=0.3", "train.optimizer=adamw", "train.steps=30"], "exploded"),
    ],
)
def test_a_diverging_run_stops_with_the_cause(overrides, message, devkit, tmp_path):
    config = tiny_config(f"data.root={devkit / 'VOC2007'}", "anchors=fpn", "eval.every=0", *overrides)
    with pytest.raises(UserError, match=rf"diverged.*{message}.*lower train\.lr"):
        train(config, tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def report_losses(monkeypatch, losses):
    """Replaces the reported loss of some steps, and leaves the training as it is."""
    step = Trainer.step

    def reported(trainer, batches):
        metrics = step(trainer, batches)
        if trainer.steps_done in losses:
            metrics[TOTAL] = metrics[TOTAL].new_tensor(losses[trainer.steps_done])
        return metrics

    monkeypatch.setattr(Trainer, "step", reported)


@pytest.fixture
def detects_nothing(devkit):
    overrides = ["anchors=fpn", "eval.every=0", "train.steps=6", "train.lr=1e-6"]
    return tiny_config(f"data.root={devkit / 'VOC2007'}", *overrides, "detection.score_threshold=0.99")


def test_a_loss_that_settles_after_an_explosion_does_not_hide_a_dead_network(
    detects_nothing, tmp_path, monkeypatch
):
    report_losses(monkeypatch, {2: 150.0, 3: 390.0})
    for _ in range(2):  # resuming does not forget it
        with pytest.raises(UserError, match=r"to 390 by step 3.*did not recover"):
            train(detects_nothing, tmp_path, resume=True)


@pytest.mark.parametrize(("native", "advised"), [("bf16", "bf16"), ("fp16", "fp32"), ("fp32", "fp32")])
def test_after_overflows_in_fp16_bf16_is_advised_only_where_it_is_native(
    native, advised, detects_nothing, tmp_path, monkeypatch
):
    def overflow(trainer, batches, step=Trainer.step):
        metrics = step(trainer, batches)
        trainer.runtime = trainer.runtime._replace(precision="fp16")
        return metrics | {SKIPPED: metrics[SKIPPED] + 1}

    monkeypatch.setattr(Trainer, "step", overflow)
    monkeypatch.setattr(divergence, "native_precision", lambda _: native)
    with pytest.raises(UserError, match=f"use precision={advised}, or"):
        train(override_config(detects_nothing, ["train.steps=1"]), tmp_path)


def test_a_dead_network_is_not_trained_to_the_end(detects_nothing, tmp_path, monkeypatch):
    report_losses(monkeypatch, {2: 1e5})
    with pytest.raises(UserError, match="did not recover"):
        train(override_config(detects_nothing, ["train.steps=30", "eval.every=1"]), tmp_path)
    assert re.findall(r"Validation at step (\d+)", (tmp_path / "train.log").read_text()) == ["6", "12"]


@pytest.mark.parametrize(
    "losses",
    [{2: 500.0, 4: 900.0, 6: 500.0}, {2: 25.0, 3: 35.0, 4: 25.0}, {1: 1e5, 2: 3e4, 3: 1e4}, {1: 1e-4}],
)
def test_hard_batches_and_early_spikes_stop_not_even_a_run_too_short_to_learn(
    losses, detects_nothing, tmp_path, monkeypatch
):
    report_losses(monkeypatch, losses)
    assert json.loads(train(detects_nothing, tmp_path).metrics.read_text())["ap50"] == 0


def test_a_run_that_recovers_from_an_explosion_ends_with_a_warning(trained, tmp_path, monkeypatch):
    report_losses(monkeypatch, {2: 1e6, 3: 1e8})
    overrides = [f"train.init_from={trained.path}", "train.steps=5", "train.lr=1e-6"]
    run = train(load_config(trained.config, overrides), tmp_path)
    assert json.loads(run.metrics.read_text())["ap50"] > 0.5
    assert "The loss exploded" in run.log.read_text()
