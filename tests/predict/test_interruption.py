"""A finished result is replaced only by a finished one, and interrupted work is kept beside it."""

import json
import signal

import numpy as np
import pytest

import frcnn
from frcnn.utils.errors import RunStopped
from tests.helpers import paint, scenes, write, write_images
from tests.predict.test_prelabelling import FORMATS
from tests.predict.test_prelabelling import read as read_labels
from tests.predict.test_video import read as read_frames
from tests.predict.test_video import write_video

SIGNALS = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, RunStopped)]


def stop_at(task, count, number=signal.SIGINT):
    return lambda now, done, total, detail="": (now, done) == (task, count) and signal.raise_signal(number)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*.*")}


@pytest.mark.parametrize(("number", "error"), SIGNALS)
def test_an_interrupted_video_plays_and_replaces_nothing(number, error, trained, tmp_path):
    frames = [np.array(paint((64, 96), [("red", (8, 10, 32, 40))]))] * 6
    clip, out = write_video(tmp_path / "clip.mp4", frames=frames), tmp_path / "out"
    finished = contents(frcnn.predict(trained.path, clip, out=out))
    with pytest.raises(error) as stopped:
        frcnn.predict(trained.path, clip, out=out, progress=stop_at("clip.mp4", 3, number))

    assert number == signal.SIGINT or stopped.value.status == 143
    assert finished.items() <= contents(out).items()
    assert len(read_frames(out / "clip.partial.mp4")) == 3
    rows = json.loads(finished["detections.json"])
    assert json.loads((out / "detections.partial.json").read_text()) == [r for r in rows if r["frame"] < 3]
    assert contents(frcnn.predict(trained.path, clip, out=out)) == finished
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_first_call_that_is_interrupted_leaves_no_file_that_looks_finished(trained, tmp_path):
    write_images(tmp_path / "in", scenes(3))
    with pytest.raises(KeyboardInterrupt):
        frcnn.predict(trained.path, tmp_path / "in", out=tmp_path / "out", progress=stop_at("Predicting", 2))
    assert set(contents(tmp_path / "out")) == {
        "im0.png.jpg",
        "im1.png.jpg",
        "detections.partial.json",
        "counts.partial.csv",
    }


def test_the_results_of_an_image_that_has_become_unreadable_are_kept(trained, tmp_path):
    write_images(tmp_path / "in", scenes(2))
    finished = contents(out := frcnn.predict(trained.path, tmp_path / "in", out=tmp_path / "out"))
    write(tmp_path / "in/im1.png", "damaged")
    for _ in range(2):
        with pytest.raises(frcnn.UserError, match="1 of the 2 files"):
            frcnn.predict(trained.path, tmp_path / "in", out=out)
    assert [path.read_bytes() for path in out.glob("*earlier*")] == [finished["detections.json"]]


@pytest.mark.parametrize("name", FORMATS)
def test_interrupted_prelabels_are_a_dataset_of_their_own(name, trained, tmp_path):
    write_images(tmp_path / "in", scenes(3, seed=7))

    def predict(**options):
        return frcnn.predict(trained.path, tmp_path / "in", out=tmp_path / "out", format=name, **options)

    finished, labels = contents(out := predict()), read_labels(tmp_path / "out")
    with pytest.raises(RunStopped, match="SIGTERM"):
        predict(progress=stop_at("Predicting", 2, signal.SIGTERM))
    assert finished.items() <= contents(out).items() and read_labels(out) == labels
    assert read_labels(out / "partial") == {stem: labels[stem] for stem in ("im0", "im1")}
    assert contents(predict()) == finished


def test_partial_prelabels_that_were_corrected_are_not_removed(trained, tmp_path):
    write_images(tmp_path / "in", scenes(2))
    call = {"run": trained.path, "inputs": tmp_path / "in", "out": tmp_path / "out", "format": "yolo"}
    with pytest.raises(KeyboardInterrupt):
        frcnn.predict(**call, progress=stop_at("Predicting", 1))
    corrected = write(tmp_path / "out/partial/labels/im0.txt", "")
    frcnn.predict(**call)
    assert corrected.exists()
