"""What a run and an evaluation say at their end."""

import json
import logging
import shutil

import pytest

from frcnn.config import load_config
from frcnn.evaluation.summary import log_scores
from frcnn.training.ending import likely_cause, log_ending
from frcnn.weights.run_folder import RunFolder

SCORES = {"ap": 0.41, "ap50": 0.72, "precision": 0.83, "recall": 0.64, "threshold": 0.35}


@pytest.fixture
def said(caplog):
    def call(function, *args, level=logging.INFO):
        caplog.clear()
        with caplog.at_level(level, "frcnn"):
            function(*args)
        return "\n".join(caplog.messages)

    return call


@pytest.fixture
def metrics(trained):
    return json.loads(trained.metrics.read_text()) | SCORES


def test_the_scores_end_with_the_four_main_figures_and_show_voc_metrics_only_for_voc(metrics, said):
    voc, coco = said(log_scores, metrics, "voc"), said(log_scores, metrics, "coco")
    assert "VOC07 AP" in voc and "VOC" not in coco.replace(metrics["split"], "")
    assert "AP 0.410, AP50 0.720, precision 0.830, recall 0.640" in coco and "F1, 0.35" in coco
    assert "green" in coco


def test_a_long_class_table_is_shown_only_at_the_debug_level(metrics, said):
    metrics["per_class"] = {f"kind{number}": metrics["per_class"]["red"] for number in range(80)}
    brief = said(log_scores, metrics, "coco")
    assert len(brief.splitlines()) <= 5 and "kind" not in brief
    assert "kind79" in said(lambda: log_scores(metrics, "coco"), level=logging.DEBUG)


def test_a_run_that_learnt_nothing_says_why_and_suggests_no_export(trained, metrics, tmp_path, said):
    run, config = RunFolder(tmp_path), load_config("custom", ["train.optimizer=sgd", "train.lr=0.3"])
    shutil.copy(trained.weights, run.weights)
    shutil.copy(trained.record, run.record)

    def ending(**scores):
        run.metrics.write_text(json.dumps(metrics | scores))
        return said(log_ending, run, config, "voc", False)

    assert "frcnn export" in ending() and "learnt almost nothing" not in ending()
    dead = ending(ap=0.0, ap50=0.0, precision=None, recall=None, threshold=None)
    assert "learnt almost nothing" in dead and "train.lr=0.3 is too high for sgd" in dead
    assert "frcnn export" not in dead and "precision 0.000, recall 0.000" in dead
    assert "no objects to score" in ending(ap=None, ap50=None)


@pytest.mark.parametrize(
    ("overrides", "steps", "cause"),
    [
        (["train.lr=0.03"], 50, "too high"),
        (["train.lr=1e-7"], 5000, "too low"),
        (["train.optimizer=sgd", "train.lr=0.03"], 50, "too short"),
        (["train.optimizer=sgd", "train.lr=0.08", "train.batch_size=64"], 5000, "labels"),
        (["model.pretrained=false"], 5000, "not pretrained"),
        ([], 5000, "labels"),
    ],
)
def test_the_likely_cause_follows_the_settings(overrides, steps, cause):
    assert cause in likely_cause(load_config("custom", overrides), steps)


@pytest.mark.parametrize(("before", "is_worse"), [(0.6, True), (0.415, False)])
def test_a_fine_tuned_model_that_became_worse_is_not_offered_for_export(
    before, is_worse, trained, metrics, tmp_path, said
):
    run, scores = RunFolder(tmp_path), {"ap": before, "ap50": 0.9}
    fine_tuning = {"before": scores, "dropped_classes": [], "new_classes": []}
    run.record.write_text(json.dumps(json.loads(trained.record.read_text()) | {"fine_tuning": fine_tuning}))
    run.metrics.write_text(json.dumps(metrics))
    text = said(log_ending, run, load_config("custom", ["train.init_from=earlier"]), "coco", False)
    assert ("made the model worse" in text, "frcnn export" in text) == (is_worse, not is_worse)
