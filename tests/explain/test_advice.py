import csv
import json
import shlex

import numpy as np
import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.explain import findings, trial_settings
from frcnn.explain.commands import Commands
from frcnn.explain.funnel import Funnel
from frcnn.explain.replay import Recording
from frcnn.explain.retraining import retraining_advice
from frcnn.inference.engine import detect_records
from frcnn.inference.trained import open_run
from frcnn.utils.progress import silent
from tests.helpers import record, scenes, settings, voc_xml, write, write_devkit


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Other images, with one wrong class in each split."""
    splits = {"trainval": scenes(3, seed=7, prefix="a"), "test": scenes(12, seed=8, prefix="b")}
    root = write_devkit(tmp_path_factory.mktemp("other") / "VOC2007", **splits)
    for name, made in zip(("a0", "b0"), splits.values(), strict=True):
        size, ((_, box), second) = made[name]
        write(root / "Annotations" / f"{name}.xml", voc_xml(size, [("blue", box), second], f"{name}.png"))
    return [f"data.root={root}", "data.train=trainval", "data.val=test"]


def explained(folder, run, *overrides, **options):
    frcnn.explain(run, *overrides, out=folder, json=folder / "e.json", **options)
    return json.loads((folder / "e.json").read_text())


def follow(advice, folder):
    assert main([*shlex.split(advice["command"])[1:], "--out", str(folder)]) == 0
    return json.loads((folder / "metrics.json").read_text())["ap"]


def test_advice_gives_what_it_states(trained, data, tmp_path):
    report = explained(tmp_path, trained.path, *data, "input.short_side=112", "detection.max_detections=1")
    top = report["advice"][0]
    assert {word.split("=")[0] for word in top["overrides"]} >= {
        "input.short_side",
        "detection.max_detections",
    }
    for number, advice in enumerate(report["advice"]):
        assert follow(advice, tmp_path / str(number)) == pytest.approx(advice["ap"], abs=1e-6)
        assert top["gain"] >= advice["gain"] == advice["ap"] - report["metrics"]["ap"] > advice["noise"]
    assert len(report["trials"]) <= 14
    for trial in report["trials"]:  # a trial is never called chance beside an interval that says otherwise
        low, high = trial["interval"]
        assert (low + high) / 2 == pytest.approx(trial["gain"])
        assert (trial["verdict"] == "worse") == (high < 0)
        assert trial["verdict"] != "unclear" or low <= 0 <= high


def test_a_large_split_is_tried_in_part_and_scored_whole(trained, data, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "TRIAL_IMAGES", 4)
    report = explained(tmp_path, trained.path, *data, "proposal.post_nms_test=1")
    (advice,) = report["advice"]
    assert "proposal.post_nms_test=1000" in advice["overrides"]
    assert follow(advice, tmp_path / "eval") == pytest.approx(advice["ap"], abs=1e-12)
    assert "tried on 4 of the 12 images" in (tmp_path / "report.html").read_text()


def test_nothing_is_advised_where_nothing_helps_and_both_splits_are_searched(
    trained, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial_settings, "size_ladders", lambda _: [[{"input.short_side": 32}]] * 2)
    monkeypatch.setattr(trial_settings, "detection_choices", lambda *_: [[{"detection.max_detections": 300}]])
    report = explained(tmp_path, trained.path, *data)
    assert report["advice"] == [] and len(report["trials"]) >= 2
    assert [each["overrides"] for each in report["trials"]].count(["input.short_side=32"]) == 1

    with (tmp_path / "suspect_labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == [row["file"] for row in report["suspect_labels"]]
    assert {(row["split"], row["file"][-6:], row["class"], row["suggested"]) for row in rows[:2]} == {
        ("trainval", "a0.png", "blue", "red"),
        ("test", "b0.png", "blue", "red"),
    }
    assert len(report["false_positives"]) == sum(report["false_positive_counts"].values())
    assert [each["file"][-6:] for each in report["false_positives"] if each["kind"] == "wrong_class"] == [
        "b0.png"
    ]


@pytest.mark.parametrize(
    "tiling", [[], ["input.tile=64", "eval.batch_size=2", "proposal.min_objectness=0.1"]]
)
def test_a_replay_is_what_the_network_would_give(tiling, trained, monkeypatch):
    monkeypatch.setattr("frcnn.stages.proposal.ALWAYS_LIKELY", 1)  # the number of proposals then varies
    _, engine, dataset = open_run(trained.path, [*tiling, "detection.objectness_weight=0.5"], silent)
    words = ["detection.objectness_weight=0.5", "detection.nms_iou=0.7", "detection.vote_iou=0.6"]
    other, records = open_run(trained.path, [*tiling, *words], silent).engine, dataset.splits["val"].records
    recording = Recording(engine, records)
    detect_records(recording.engine, records)
    for replayed, real in zip(recording.replay(other.config), detect_records(other, records), strict=True):
        assert len(real.scores)
        for name, column in real.columns().items():
            np.testing.assert_allclose(getattr(replayed, name), column, atol=1e-4)


def test_tiles_are_tried_only_for_images_that_resizing_shrinks():
    config = settings("input.short_side=400")
    assert trial_settings.tile_ladder(config, [record([], size=(600, 800))]) == []
    ladder = trial_settings.tile_ladder(config, [record([], size=(2000, 3000))])
    assert [tuple(rung.values()) for rung in ladder] == [(1000, 0.4), (400, 1)]


def test_a_filter_is_loosened_only_if_it_loses_objects():
    config = settings(
        "proposal.min_objectness=0.1", "roi_head.cascade=[0.6]", "roi_head.cascade_min_score=0.1"
    )
    for step, key in (("min_objectness", "proposal"), ("cascade_min_score", "roi_head")):
        lost = {"min_objectness": 0, "cascade_min_score": 0} | {step: 0.05}
        assert trial_settings.looser_filters(config, lost) == {f"{key}.{step}": 0}


def test_every_untested_advice_has_a_value_and_a_command_that_runs(trained, devkit, tmp_path):
    report = {
        "objects": 20,
        "lost": {"anchors": 5},
        "metrics": {"ap50": 0.3},
        "training_split": {"ap50": 0.6, "all_images": 12},
        "error_costs": [{"kind": kind, "ap50_gain": 0.1} for kind in ("wrong_class", "background")],
        "classes": ["blue", "green", "red"],
        "rare_classes": ["blue"],
        "confusion": [[0, 0, 9, 0], [0, 1, 4, 0], [0, 0, 1, 0], [0, 0, 0, 0]],
        "suspect_labels": [{}],
    }
    none_found = np.zeros(20, int)
    funnel = Funnel(("anchors",), *[none_found] * 4, shapes=np.full((20, 2), 8))
    config, commands = load_config(trained.config), Commands(trained, trained.weights, ["data.val=other"])
    advice = retraining_advice(report, funnel, config, commands)
    words = [shlex.split(each["command"])[1:] for each in advice]
    assert [each[2:] for each in words] == [
        ["input.short_side=96", "anchors=auto"],
        ["anchors=auto"],
        ["train.steps=480"],
        ["NEW_IMAGES", "--format", "yolo"],
        ["augment.scale_jitter=[0.6,1.6]", "augment.color_jitter=0.3", "augment.mosaic=0.5"],
        ['data.rename={"green":"red"}'],
        [],
    ]
    assert "input.short_side=96" in advice[0]["action"] and "12 more images" in advice[3]["action"]

    settings_of_all = [word for each in words if each[0] == "train" for word in each[2:]]
    assert (
        main(
            [*words[-1], *settings_of_all, "train.steps=1", "eval.pictures=0", "--out", str(tmp_path / "run")]
        )
        == 0
    )
    assert list(json.loads((tmp_path / "run" / "metrics.json").read_text())["per_class"]) == ["blue", "red"]
    images = str(devkit / "VOC2012" / "JPEGImages")
    assert (
        main(
            [
                *(images if word == "NEW_IMAGES" else word for word in words[3]),
                "--out",
                str(tmp_path / "next"),
            ]
        )
        == 0
    )
    best = Commands(trained, trained.best_weights, []).train({})
    assert shlex.split(best)[2:] == [str(trained.path), f"train.init_from={trained.best_weights}"]


def test_against_another_run(trained, data, tmp_path):
    options = {"against": trained.path, "quick": True}
    report = explained(tmp_path, trained.path, *data, "detection.max_detections=1", **options)
    against = report["against"]
    assert against["settings"]["detection.max_detections"] == [1, 100]
    assert against["ap"] == pytest.approx(report["metrics"]["ap"])
    assert against["other_ap"] == pytest.approx(frcnn.evaluate(trained.path, *data, out=tmp_path)["ap"])
    assert against["difference"] == against["ap"] - against["other_ap"] < against["interval"][1] < 0
    assert against["exceeds_noise"] and len(against["lost"]) >= 8 and len(against["gained"]) <= 1

    same = explained(tmp_path / "same", trained.path, **options)["against"]
    assert (same["settings"], same["gained"], same["lost"], same["exceeds_noise"]) == ({}, [], [], False)


def test_a_comparison_leaves_out_what_the_other_run_trained_on(trained, data, tmp_path):
    other = frcnn.train(trained.config, *data, "train.steps=1", "eval.pictures=0", out=tmp_path / "other")
    words = [data[0], "data.val=[test,trainval]"]
    report = explained(tmp_path, trained.path, *words, against=other, quick=True)
    assert (report["metrics"]["images"], report["against"]["images"]) == (15, 12)
    assert "The comparison leaves out 3 images that the other run trained on." in report["notes"]
