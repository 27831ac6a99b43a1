import csv
import json
import sys

import numpy as np
import pytest

import frcnn
from frcnn.predict.tracking import Tracker
from frcnn.structures.instances import Instances
from tests.helpers import paint
from tests.predict.test_video import read, write_video


def frame(*objects):
    """Each object is the left edge of a 20 px box, a class and a score."""
    x, labels, scores = np.reshape(objects, (-1, 3)).T
    boxes = np.stack([x, 0 * x, x + 20, 0 * x + 20], axis=1)
    return Instances(boxes=boxes, labels=labels.astype(int), scores=scores)


def track(frames, rate=5):
    tracker = Tracker(np.array([0.3, 0.2]), rate)
    return [tracker.update(each).tolist() for each in frames], tracker.counts.tolist()


def test_the_runs_low_threshold_starts_a_track_and_a_weaker_score_only_continues_one():
    frames = [
        frame((3 * n, 0, score), (200, 0, 0.25), (300, 1, 0.25)) for n, score in enumerate([0.31, 0.06, 0.31])
    ]
    assert track(frames) == ([[1, -1, 2]] * 3, [1, 1])


def test_a_detection_in_a_single_frame_is_not_counted():
    frames = [frame(), frame((0, 0, 0.9), (100, 1, 0.9)), frame((100, 1, 0.9), (0, 0, 0.1)), frame()]
    assert track(frames) == ([[], [-1, -1], [1, -1], []], [0, 1])


def test_an_object_that_is_taken_for_two_classes_counts_once_as_the_usual_one():
    frames = [frame((0, 0, 0.6), (1, 1, 0.5)), frame((1, 1, 0.6), (0, 0, 0.5)), frame((0, 1, 0.6))]
    assert track(frames) == ([[1, -1], [1, -1], [1]], [0, 1])


@pytest.mark.parametrize(("gap", "expected"), [(4, [1, 1]), (5, [1, 1]), (7, [-1, 2])])
def test_a_track_outlasts_a_gap_of_a_second(gap, expected):
    ids, _ = track([frame((0, 0, 0.9)), *[frame()] * gap, *[frame((0, 0, 0.9))] * 2])
    assert [each[0] for each in ids[-2:]] == expected


def test_an_object_that_moves_by_its_own_width_keeps_its_id():
    assert track([frame((20 * n, 0, 0.9)) for n in range(8)]) == ([[1]] * 8, [1, 0])


def test_predict_and_the_detector_track_and_count_each_video(trained, tmp_path):
    objects = [[("red", (2 + n, 10, 26 + n, 40)), *[("blue", (60, 20, 84, 50))] * (n > 3)] for n in range(12)]
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, frames=[np.array(paint((64, 96), each)) for each in objects])

    out = frcnn.predict(trained.path, tmp_path, out=tmp_path / "out", track=True, stride=2)

    rows = [row for row in json.loads((out / "detections.json").read_text()) if row["image_id"][0] == "b"]
    tracked = [(row["frame"], row["track_id"], row["category_name"]) for row in rows if row["track_id"]]
    assert sorted(tracked) == sorted(
        [(n, 1, "red") for n in range(0, 12, 2)] + [(n, 2, "blue") for n in (6, 8, 10)]
    )
    assert list(csv.reader((out / "counts.csv").read_text().splitlines())) == [
        ["image_id", "counted", "blue", "green", "red", "total"],
        *([name, "tracks", "1", "0", "1", "2"] for name in ("a.mp4", "b.mp4")),
    ]
    assert [each.time for each in read(out / "a.mp4")] == pytest.approx(np.arange(6) / 15, abs=0.001)

    detector = frcnn.load(trained.path)
    found = [each[each.track_ids > 0] for each in detector.video(tmp_path / "b.mp4", stride=2, track=True)]
    assert [(p.frame, *row) for p in found for row in zip(p.track_ids, p.names, strict=True)] == tracked
    assert sorted(found[-1].to_supervision().tracker_id) == [1, 2]
    assert [(p.frame, p.track_ids) for p in detector(tmp_path / "a.mp4")] == [(n, None) for n in range(12)]


def test_a_missing_tracker_is_reported_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackforge", None)
    with pytest.raises(frcnn.UserError, match="pip install"):
        frcnn.predict("run", "clip.mp4", track=True)
