import json
import shlex

import numpy as np
import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.weights.file import read_info
from tests.helpers import ROOT, paint, scenes, write_images


@pytest.mark.parametrize(
    "setting",
    [
        "detection.class_thresholds={red: 1}",
        'detection.class_thresholds={"red":1}',
        "detection.class_thresholds.red=1",
    ],
)
def test_a_named_class_is_cut_and_the_others_are_not(setting, trained):
    image = paint(*scenes(1)["im0"])
    names = frcnn.load(trained.path)(image).names
    assert {"red", "green"} <= set(names)
    assert frcnn.load(trained.path, setting)(image).names == [name for name in names if name != "red"]


def test_the_reports_thresholds_are_the_weights_and_predict_takes_both(trained, tmp_path):
    frcnn.explain(trained.path, quick=True, out=tmp_path, json=tmp_path / "e.json")
    report = json.loads((tmp_path / "e.json").read_text())
    assert list(report["thresholds"].values()) == read_info(trained.weights).class_thresholds

    write_images(tmp_path / "in", scenes(3))
    words = [str(tmp_path / "in") if w == "IMAGES" else w for w in shlex.split(report["thresholds_command"])]
    assert main([*words[1:], "--out", str(tmp_path / "a")]) == 0
    frcnn.predict(trained.path, tmp_path / "in", "detection.class_thresholds=best", out=tmp_path / "b")
    frcnn.predict(trained.path, tmp_path / "in", "detection.score_threshold=0", out=tmp_path / "c")
    copied, best, every = (json.loads((tmp_path / each / "detections.json").read_text()) for each in "abc")
    kept = [row for row in every if row["score"] >= report["thresholds"][row["category_name"]]]
    assert copied == best == kept and 0 < len(kept) < len(every)


def test_a_drawing_shows_what_a_low_threshold_keeps(trained):
    found = frcnn.load(
        trained.path, "detection.score_threshold=0", "detection.class_thresholds={red: 0, green: 0, blue: 0}"
    )(paint(*scenes(1)["im0"]))
    assert found.scores.min() < 0.5
    assert np.array_equal(found.plot(), found.plot(0))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{redd: 0.5}", "no class 'redd'"),
        ("{red:0.5}", "a space after each colon"),
        ("{red: 50}", "from 0 to 1"),
    ],
)
def test_bad_thresholds_are_refused(value, message, trained):
    with pytest.raises(frcnn.UserError, match=message):
        frcnn.load(trained.path, f"detection.class_thresholds={value}")


def test_old_weights_say_where_to_get_thresholds():
    with pytest.raises(frcnn.UserError, match=r"records no thresholds.*explain"):
        frcnn.load(ROOT / "tests/fixtures/format1/run", "detection.class_thresholds=best")


@pytest.mark.parametrize(("limit", "warns"), [(1, True), (8, False)])
def test_the_limit_is_mentioned_only_where_it_may_cut_confident_detections(
    limit, warns, trained, tmp_path, caplog
):
    write_images(tmp_path, scenes(3))
    words = ["detection.score_threshold=0", f"detection.max_detections={limit}"]
    out = frcnn.predict(trained.path, tmp_path, *words, out=tmp_path / "out")
    assert len(json.loads((out / "detections.json").read_text())) == 3 * limit
    assert ("reached the limit" in caplog.text) == warns


def test_prelabels_follow_the_class_thresholds(trained, tmp_path):
    write_images(tmp_path / "in", scenes(3))
    setting = "detection.class_thresholds={red: 1}"
    out = frcnn.predict(
        trained.path, tmp_path / "in", setting, format="voc", threshold=0.5, out=tmp_path / "out"
    )
    labels = "".join(file.read_text() for file in out.rglob("*.xml"))
    assert "<name>green" in labels and "<name>red" not in labels
