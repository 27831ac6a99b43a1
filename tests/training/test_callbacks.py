import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.training.callbacks import runner
from frcnn.training.checkpoints import load_newest_checkpoint
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.weights.file import read_info
from tests.helpers import tiny_config


class Recorder:
    def __init__(self, stop_at=None):
        self.calls, self.stop_at = [], stop_at

    def note(self, hook, event):
        self.calls.append((hook, event))
        if (hook, event.step) == self.stop_at:
            event.stop()

    def on_step(self, event):
        self.note("step", event)

    def on_validation(self, event):
        self.note("validation", event)

    def on_end(self, event):
        self.note("end", event)

    @property
    def order(self):
        return [(hook, event.step) for hook, event in self.calls]


@pytest.fixture
def config(devkit):
    """Epochs of 6 steps."""
    steps = ["train.steps=8", "train.log_every=4", "eval.every=1", "anchors=fpn"]
    return tiny_config(f"data.root={devkit / 'VOC2007'}", *steps)


def steps(first, last):
    return [("step", number) for number in range(first, last + 1)]


def test_a_callback_gets_every_step_and_what_tensorboard_and_metrics_json_hold(config, tmp_path, monkeypatch):
    recorder, fetches, fetched_by_step, fetch = Recorder(), [], [], runner.fetch_metrics
    monkeypatch.setattr(runner, "fetch_metrics", lambda *args: fetches.append(1) or fetch(*args))
    counter = SimpleNamespace(on_step=lambda event: fetched_by_step.append(len(fetches)))
    run = train(config, tmp_path, callbacks=[recorder, counter])

    assert recorder.order == [*steps(1, 6), ("validation", 6), *steps(7, 8), ("validation", 8), ("end", 8)]
    assert {event.run for _, event in recorder.calls} == {tmp_path}
    assert fetched_by_step == [0, 1, 1, 1, 4, 4, 6, 6], "the GPU is waited for only at steps 1, 4, 6 and 8"
    assert (
        recorder.calls[-1][1].metrics == recorder.calls[-2][1].metrics == json.loads(run.metrics.read_text())
    )

    metrics = [dict(event.metrics) for hook, event in recorder.calls if hook == "step"]
    assert {type(value) for each in metrics for value in each.values()} == {float}
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in events.Scalars("loss/total")] == [1, 4, 6, 8]
    assert events.Scalars("loss/total")[1].value == pytest.approx(
        sum(m["loss/total"] for m in metrics[1:4]) / 3
    )
    assert events.Scalars("train/lr")[1].value == pytest.approx(metrics[3]["train/lr"])


@pytest.mark.parametrize(("hook", "step"), [("step", 3), ("step", 6), ("validation", 6)])
def test_a_stopped_run_is_saved_scored_and_finished(hook, step, config, tmp_path):
    recorder = Recorder(stop_at=(hook, step))
    run = train(config, tmp_path, callbacks=[recorder])
    train(config, tmp_path, resume=True, callbacks=[recorder])

    assert recorder.order == [*steps(1, step), ("validation", step), ("end", step)]
    assert recorder.calls[-1][1].metrics == json.loads(run.metrics.read_text())
    assert (read_info(run.weights).step, read_info(run.weights).total_steps) == (step, step)
    checkpoint = load_newest_checkpoint(run.checkpoints)
    assert checkpoint["steps_done"] == step
    torch.testing.assert_close(load_file(run.weights), dict(checkpoint["model"]), atol=0, rtol=0)
    assert f"ended the run at step {step} of 8" in run.log.read_text()


def test_a_callbacks_own_error_arrives_as_it_is(config, tmp_path):
    def fail(event):
        raise ConnectionError("the tracking server is down")

    with pytest.raises(ConnectionError, match="tracking server"):
        train(config, tmp_path, callbacks=[SimpleNamespace(on_step=fail)])


class Misspelt(Recorder):
    def on_valdation(self, event): ...


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([Misspelt()], "Misspelt has on_valdation.*Did you mean 'on_validation'"),
        ([SimpleNamespace(on_step=print, onEnd=print)], "has onEnd"),
        ([object()], "would never be called.*on_step, on_validation, on_end"),
        ([steps], "steps would never be called"),
        ([Recorder], r"Pass Recorder\(\), not the class"),
        ([SimpleNamespace(on_end=lambda: None)], r"on_end\(self, event\)"),
        (Recorder(), "must be a list"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_at_once(callbacks, message, config, tmp_path):
    with pytest.raises(UserError, match=message):
        train(config, tmp_path / "run", callbacks=callbacks)
    assert not (tmp_path / "run").exists()
