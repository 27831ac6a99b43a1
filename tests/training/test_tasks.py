"""Training with masks and with rotated boxes: resuming, the best weights, and fine-tuning between tasks."""

import json
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.training.callbacks.best import BestWeights
from frcnn.training.callbacks.events import Event
from frcnn.utils.errors import RunStopped, UserError
from frcnn.weights.file import read_info
from frcnn.weights.fine_tune import inherit, start_from
from frcnn.weights.run_folder import RunFolder

PREFIXES = {"masks": "mask_", "rotated": "rotated_"}


@pytest.fixture(params=PREFIXES)
def task_run(request):
    return request.param, request.getfixturevalue(f"trained_{request.param}")


def test_eval_and_its_result_files_give_the_runs_own_scores_and_threshold(task_run, tmp_path):
    task, run = task_run
    metrics = json.loads(run.metrics.read_text())
    assert read_info(run.weights).threshold == metrics[f"{PREFIXES[task]}threshold"]
    assert frcnn.evaluate(run.path, out=tmp_path) == metrics and metrics[f"{PREFIXES[task]}ap50"] > 0.5
    again = frcnn.evaluate(run.path, detections=tmp_path / "detections.json")
    assert again["per_class"] == metrics["per_class"]
    with pytest.raises(UserError, match=f"trained with task={task}, which cannot be changed"):
        frcnn.evaluate(run.path, "task=boxes", out=tmp_path / "boxes")


def test_a_fine_tuned_run_resumes_exactly_and_only_with_its_task(task_run, tmp_path):
    task, earlier = task_run
    words = [
        earlier.path,
        "train.steps=4",
        "augment.mosaic=0.5",
        "augment.quarter_turns=1",
        "eval.pictures=0",
    ]
    whole, stopped = frcnn.train(*words, out=tmp_path / "whole"), tmp_path / "stopped"
    stop = SimpleNamespace(on_step=lambda event: event.step == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RunStopped):
        frcnn.train(*words, out=stopped, callbacks=[stop])
    with pytest.raises(UserError, match=f'task: "{task}" -> "boxes"'):
        frcnn.train(stopped, "task=boxes", resume=True)
    frcnn.train(stopped, resume=True)

    weights = (load_file(each / "model.safetensors") for each in (whole, stopped))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    before = json.loads(earlier.metrics.read_text())[f"{PREFIXES[task]}ap"]
    assert f"the scores are {PREFIXES[task][:-1]} AP {before:.3f}" in (whole / "train.log").read_text()


def test_boxes_and_a_task_can_each_start_from_the_other(task_run, trained):
    task, run = task_run
    for source, target in ((trained, task), (run, "boxes")):
        info, saved = read_info(source.weights), load_file(source.weights)
        assert inherit(load_config("custom"), info.config).task == info.config.task
        config = inherit(load_config("custom", [f"task={target}"]), info.config)
        model = build_detector(config, 3, load_pretrained=False)
        note, state = start_from(source.weights, model, config, info.classes), model.state_dict()

        fresh = {key for key in state if key not in saved or not torch.equal(state[key], saved[key])}
        if task == "rotated":
            assert note.endswith("untrained: the deltas of roi_head.regress.")
            assert fresh == {"roi_head.regress.weight", "roi_head.regress.bias"}
        else:
            assert note.endswith(
                "untrained: the mask branch." if target == task else "All weights were kept."
            )
            assert fresh == {key for key in state if key.startswith("roi_head.mask_branch")}


def test_the_tasks_own_ap_picks_the_best_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(BestWeights, "_save", lambda self, picked: None)
    trainer = SimpleNamespace(config=load_config("custom"))
    callback = BestWeights(SimpleNamespace(run=RunFolder(tmp_path), trainer=trainer), dict)
    for step, ap, mask_ap in ((1, 0.5, 0.2), (2, 0.4, 0.3), (3, 0.6, 0.1)):
        metrics = {"ap": ap, "ap50": 1, "mask_ap": mask_ap, "mask_ap50": 1, "split": "val"}
        callback.on_validation(Event(step, 3, tmp_path, metrics))
    best = json.loads((tmp_path / "best.json").read_text())["best"]
    assert best == {"step": 2, "ap": 0.4, "ap50": 1, "mask_ap": 0.3, "mask_ap50": 1}
