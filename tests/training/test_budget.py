"""`train.minutes`, on a clock that only steps and validations move."""

import json
import shutil
import signal
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.api.training import plan as plan_run
from frcnn.autoconfig.planning import Timing
from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.config.schedule import Schedule
from frcnn.training import budget, fine_tuning, fitting
from frcnn.training.limited_scoring import detect_in_time
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.progress import silent
from frcnn.weights.file import read_info
from tests.helpers import TINY, record, settings

QUICK = [*(each for each in TINY if "batch_size" not in each), "anchors=fpn", "train.checkpoint_epochs=99"]


class Clock:
    """A callback too. From step `change` on, all work takes `factor` times as long as it was timed."""

    def __init__(self, monkeypatch, factor=1.0, change=0, stop_at=None):
        self.time, self.pace, self.timings, self.rates = 1.0, 1.0, 0, []
        self.factor, self.change, self.stop_at = factor, change, stop_at
        monkeypatch.setattr(budget, "now", lambda: self.time)
        monkeypatch.setattr("frcnn.api.training.time", SimpleNamespace(monotonic=lambda: self.time))
        monkeypatch.setattr(fitting, "measure", self.measure)

    def measure(self, config, *_):
        self.time, self.timings = self.time + 2, self.timings + 1
        return Timing(step=2, scoring=8, memory=0, accumulate=1)

    def on_step(self, event):
        self.pace = self.factor if event.step >= self.change else 1
        self.time += 2 * self.pace
        self.rates.append(event.metrics["train/lr"])
        if event.step == self.stop_at:
            signal.raise_signal(signal.SIGTERM)

    def on_validation(self, event):
        self.time += 8 * self.pace


def assert_same_weights(run, other):
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (run, other)), atol=0, rtol=0
    )


def test_a_replan_changes_no_earlier_step_and_the_schedule_still_ends():
    schedule = Schedule([(0, 100)])
    assert [schedule.position(step) for step in range(101)] == list(range(101))
    schedule.replan(20, 60)
    schedule.replan(40, 120)
    assert [schedule.position(step) for step in (0, 19, 20, 21, 40, 42, 120)] == [0, 19, 20, 22, 60, 61, 100]
    assert [schedule.length_at(step) for step in (19, 20, 40)] == [100, 60, 120]


@pytest.mark.parametrize(("factor", "change"), [(1, 0), (3, 100), (3, 420), (0.4, 50), (10, 2)])
@pytest.mark.parametrize("interval", [0, 100])
def test_the_plan_follows_the_machines_speed(factor, change, interval, monkeypatch):
    clock = SimpleNamespace(time=0.0)
    monkeypatch.setattr(budget, "now", lambda: clock.time)
    allowed, step, length = budget.Budget(10, 0, 0, Timing(1, 10, 0, 1), None), 0, 590
    while step < length:
        step += 1
        pace = factor if step >= change else 1
        clock.time += pace
        length = allowed.new_length(step, step + 2, length, interval) or length
        if step == length or (interval and step % interval == 0):
            with allowed.validating():
                clock.time += 10 * pace
    assert 0.92 * 600 < clock.time < 1.05 * 600


def test_a_slowed_run_ends_in_time_and_resumes_and_repeats_exactly(devkit, tmp_path, monkeypatch):
    words = [devkit / "VOC2007", *QUICK, "train.minutes=1.5", "augment.mosaic=0.5", "augment.plain_end=0.3"]
    words += ["augment.full_strength_epochs=5", "data.workers=1"]
    clock = Clock(monkeypatch, factor=2, change=4, stop_at=11)
    with pytest.raises(RunStopped):
        frcnn.train(*words, out=tmp_path / "run", callbacks=[clock])
    first_plan, timings = load_config(tmp_path / "run/config.yaml").train.steps, clock.timings
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    clock.time += 1000  # between two commands
    run = frcnn.train(*words, out=tmp_path / "run", resume=True, callbacks=[clock])
    assert clock.time - 1001 == pytest.approx(90, rel=0.1)
    saved, info = load_config(run / "config.yaml"), read_info(run / "model.safetensors")
    assert len(clock.rates) == saved.train.steps == info.step < 0.7 * first_plan
    falling = clock.rates[-1 - clock.rates[::-1].index(max(clock.rates)) :]  # from the end of the peak
    assert all(a > b for a, b in pairwise(falling)) and falling[-1] < 0.1 * falling[0]
    assert (saved, saved.auto, saved.train.minutes) == (info.config, False, None)

    assert_same_weights(frcnn.train(run / "config.yaml", "data.workers=0", out=tmp_path / "again"), run)
    assert frcnn.train(*words, out=run, resume=True) == frcnn.train(run, resume=True) == run
    with pytest.raises(UserError, match=r"train.batch_size: 2 -> 4"):
        frcnn.train(*words, "train.batch_size=4", out=tmp_path / "copy", resume=True)
    frcnn.train(tmp_path / "copy", "train.minutes=0.5", resume=True, callbacks=[clock])
    assert read_info(tmp_path / "copy/model.safetensors").step < info.step
    assert clock.timings == timings


@pytest.mark.parametrize(
    ("seconds", "overrides", "expected"),
    [
        (0.125, [], 408),  # 85% of the 60 seconds go to detecting
        (0.125, ["train.init_from=earlier"], 204),
        (0.125, ["eval.time_share=null"], 1000),
        (0.03125, [], 1000),
        (2, [], 100),
        (2, ["input.tile=60"], 25),
    ],
)
def test_only_as_many_images_are_scored_as_fit_in_a_tenth(seconds, overrides, expected, monkeypatch):
    clock, told = Clock(monkeypatch), []
    records, config = [record([], id=i) for i in range(1000)], settings("train.minutes=10", *overrides)

    def detect(some, progress):
        clock.time += seconds * len(some)
        progress("Detecting", 1, 1)
        return [each.id for each in some]

    scored, results = detect_in_time(detect, records, config, lambda _, *counts: told.append(counts))
    assert [each.id for each in scored] == results == sorted(set(results)) and len(results) == expected
    assert results[-1] > 900 and told[-1][0] == told[-1][1]
    seconds = 99
    assert detect_in_time(detect, records, config, silent, count=expected)[1] == results


def test_a_run_that_scored_a_subset_says_so_and_eval_scores_all(trained, tmp_path, monkeypatch):
    clock, counts = Clock(monkeypatch), []
    monkeypatch.setattr("frcnn.training.limited_scoring.MIN_SCORED", 2)

    def slow(engine, records, progress, plain=fine_tuning.detect_records):
        clock.time += 0.4 * len(records)
        return plain(engine, records, progress)

    monkeypatch.setattr(fine_tuning, "detect_records", slow)
    watch = SimpleNamespace(on_validation=lambda event: counts.append(event.metrics["images"]))
    words = [trained.config, f"train.init_from={trained.path}", "train.minutes=0.5", "train.steps=2"]
    run = frcnn.train(*words, out=tmp_path / "run", callbacks=[clock, watch])

    metrics, said = json.loads((run / "metrics.json").read_text()), (run / "train.log").read_text()
    assert (counts, metrics["images"], metrics["images_in_split"]) == ([3], 3, 5)
    assert json.loads((run / "run.json").read_text())["scored_images"] == 3
    assert (
        f"only a random 3 of the 5 validation images were scored. To score them all, run: frcnn eval {run}"
        in said
    )
    assert frcnn.evaluate(run, "eval.pictures=0")["images"] == 5


def test_a_budget_never_lengthens_what_the_user_set(devkit, tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    frcnn.train(
        devkit / "VOC2007", *QUICK, "train.minutes=1", "train.steps=7", out=tmp_path, callbacks=[clock]
    )
    assert len(clock.rates) == 7


def test_a_dry_run_times_the_machine_once_and_writes_only_its_json(devkit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [*(each for each in QUICK if "short_side" not in each), "train.batch_size=2"]
    assert (
        main(
            ["train", str(devkit / "VOC2007"), *words, "train.minutes=30", "--dry-run", "--json", "plan.json"]
        )
        == 0
    )
    assert [path.name for path in tmp_path.iterdir() if path.name[0] != "."] == ["plan.json"]
    plan, said = json.loads((tmp_path / "plan.json").read_text()), capsys.readouterr().out
    assert plan["config"]["input"]["short_side"] == 64 and plan["memory_bytes"] > 0
    assert plan["minutes"] == pytest.approx(30, rel=0.05)
    assert all(choice["reason"] in said and choice["overrides"][0] in said for choice in plan["choices"])

    monkeypatch.setattr(fitting, "measure", lambda *_: pytest.fail("The machine was timed again."))
    again = plan_run(devkit / "VOC2007", *words, "train.minutes=40")
    assert again["seconds_per_step"] == plan["seconds_per_step"] and again["steps"] > plan["steps"]
    assert main(["train", str(devkit / "VOC2007"), "--json", "other.json"]) == 1


def test_time_spent_compiling_is_not_taken_for_a_slow_machine(monkeypatch):
    clock = Clock(monkeypatch)
    allowed, length = budget.Budget(20, 0, 0, Timing(0.1, 10, 0, 1), None), 11_000
    step = 0
    while step < length:
        since, step = clock.time, step + 1
        clock.time += 120 if step in (200, 203) else 0.1
        if step in (200, 203):
            allowed.leave_out(since)
        length = allowed.new_length(step, step + 2, length, 0) or length
        assert length > 9000
    assert clock.time == pytest.approx(0.98 * 1200 - 10, abs=25)
