"""Best weights, early stopping, checkpoints as weights, and training a run for longer."""

import json
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config import load_config
from frcnn.training import validation
from frcnn.training.checkpoints import checkpoint_files
from frcnn.training.loop import train
from frcnn.utils.errors import RunStopped, UserError
from frcnn.weights.file import read_info, read_weights
from frcnn.weights.run_folder import RunFolder
from tests.helpers import ROOT, scenes, tiny_config, write_voc

AP_BY_STEP = {1: 0.1, 2: 0.3, 3: 0.2, 4: 0.25, 5: 0.9}


@pytest.fixture(scope="module")
def stopped_early(tmp_path_factory):
    """An epoch is one step. The run is interrupted in the validation that ends it, and resumed."""
    home = tmp_path_factory.mktemp("early")
    write_voc(home / "data", home / "data", scenes(10))
    settings = ["train.batch_size=8", "train.steps=9", "train.patience=2", "train.ema=0.9"]
    config, now = (
        tiny_config(f"data.root={home / 'data'}", *settings, "train.checkpoint_count=4"),
        SimpleNamespace(),
    )

    def interrupt(task, *_):
        if (task, getattr(now, "step", 0)) == ("Detecting", 4):
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        score = validation.score
        patch.setattr(validation, "score", lambda *args: score(*args) | {"ap": AP_BY_STEP[now.step]})
        callbacks = [SimpleNamespace(on_step=lambda event: setattr(now, "step", event.step))]
        with pytest.raises(RunStopped):
            train(config, home / "run", progress=interrupt, callbacks=callbacks)
        return train(config, home / "run", resume=True, callbacks=callbacks)


def test_a_run_stops_early_and_reports_its_last_weights_beside_the_best(stopped_early):
    run = stopped_early
    assert (read_info(run.weights).step, json.loads(run.metrics.read_text())["ap"]) == (4, 0.25)
    best = json.loads(run.best_scores.read_text())
    assert (best["best"]["step"], [each["ap"] for each in best["validations"]]) == (2, [0.1, 0.3, 0.2, 0.25])
    second = read_weights(checkpoint_files(run.checkpoints)[1])[1]
    torch.testing.assert_close(load_file(run.best_weights), second, atol=0, rtol=0)
    said = run.log.read_text()
    assert "AP 0.250" in said and "step 2 scored best (AP 0.300" in said and "optimistic" in said


def test_the_best_weights_are_not_scored_silently_on_the_images_that_picked_them(stopped_early, tmp_path):
    marked = frcnn.evaluate(stopped_early.best_weights, out=tmp_path)
    assert (marked["split"], marked["images"], marked["trained_on"]) == ("holdout", 2, 2)


def test_a_checkpoint_opens_as_the_weights_of_its_step(stopped_early, tmp_path):
    moved = shutil.copy(checkpoint_files(stopped_early.checkpoints)[-1], tmp_path / "last.pt")
    torch.testing.assert_close(read_weights(moved)[1], load_file(stopped_early.weights), atol=0, rtol=0)
    scores = frcnn.evaluate(checkpoint_files(stopped_early.checkpoints)[-1], out=tmp_path / "eval")
    assert (scores["split"], scores["images"], scores["trained_on"]) == ("holdout", 2, 0)

    old = RunFolder(ROOT / "tests/fixtures/format1/run")
    info, tensors = read_weights(checkpoint_files(old.checkpoints)[-1])
    assert (tensors.keys(), info.step) == (load_file(old.weights).keys(), 474)
    assert info.classes == read_info(old.weights).classes
    with pytest.raises(UserError, match="Put it back"):
        read_weights(shutil.copy(checkpoint_files(old.checkpoints)[-1], tmp_path / "old.pt"))


def test_a_finished_run_trains_on_with_the_same_holdout(stopped_early, tmp_path):
    with pytest.raises(UserError, match=r"(?s)has finished.*frcnn train \S+ train.minutes"):
        frcnn.train(stopped_early.path, "train.steps=20", resume=True)
    longer = RunFolder(frcnn.train(stopped_early.path, "train.epochs=1", "train.lr=1e-9", out=tmp_path))
    assert longer.holdout.read_text() == stopped_early.holdout.read_text()
    assert (read_info(longer.weights).step, load_config(longer.config).train.batch_size) == (1, 8)
    before, after = (load_file(run.weights)["rpn_head.conv.weight"] for run in (stopped_early, longer))
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)
    assert not read_info(longer.best_weights).picked, "one validation picks nothing"
