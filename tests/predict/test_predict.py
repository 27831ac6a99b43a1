import csv
import json
from pathlib import Path, PurePosixPath, PureWindowsPath

import cv2
import numpy as np
import pytest
from PIL import Image

from frcnn.cli.main import main
from frcnn.data.splits import signatures
from frcnn.predict.media import name_prefixes
from tests.helpers import paint, scenes, write, write_images
from tests.predict.test_video import write_video

LISTS = "counts.csv", "detections.json", "ranking.csv"


@pytest.fixture
def predict(trained):
    def run(*words, out, status=0):
        assert main(["predict", str(trained.path), *map(str, words), "--out", str(out)]) == status
        return json.loads((out / "detections.json").read_text())

    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_its_json_scores_as_the_run_does(predict, trained, devkit, tmp_path):
    (tmp_path / "empty").mkdir()  # so that the ids are long paths
    predict(*(devkit / "VOC2007/JPEGImages").glob("test*"), tmp_path / "empty", out=tmp_path)
    words = ["eval", trained.path, "--detections", tmp_path / "detections.json", "--json", tmp_path / "m"]
    assert main(list(map(str, words))) == 0
    scored, own = (json.loads(path.read_text())["ap"] for path in (tmp_path / "m", trained.metrics))
    assert scored == pytest.approx(own) and own > 0.3


def test_files_of_one_name_do_not_collide_and_a_bad_one_stops_nothing(predict, tmp_path, capsys):
    for folder, suffix in (("a", ".png"), ("a", ".jpg"), ("b/deep", ".png")):
        write_images(tmp_path / folder, scenes(1), suffix)
    write(tmp_path / "a/broken.jpg", b"no image")
    write(tmp_path / "a/broken.mp4", b"no video")
    write(tmp_path / "a/phone.heic", b"not supported")
    write(tmp_path / "a/caf\udce9.mp4", b"named in Latin-1")
    write(tmp_path / "a/notes.txt", "not looked at")
    inputs = [tmp_path / name for name in ("a", "b", "a/im0.png", "gone.png")]

    rows = predict(*inputs, "detection.max_detections=1", out=tmp_path / "out", status=1)

    assert [row["image_id"] for row in rows] == ["a/im0.jpg", "a/im0.png", "b/deep/im0.png"]
    assert set(contents(tmp_path / "out")) == {
        "a/im0.jpg",
        "a/im0.png.jpg",
        "b/deep/im0.png.jpg",
        "counts.csv",
        "detections.json",
        "ranking.csv",
    }
    shown = capsys.readouterr()
    assert all(
        name in shown.out for name in ("broken.jpg", "broken.mp4", "gone.png", "phone.heic", "caf", "1 .txt")
    )
    assert "5 of the 8" in shown.err


def test_inputs_and_strangers_are_never_overwritten_and_drawings_are_no_inputs(predict, tmp_path):
    write_images(tmp_path, scenes(2), ".jpg")
    before = contents(tmp_path)
    assert predict(tmp_path, out=tmp_path) == predict(tmp_path, out=tmp_path)
    assert set(contents(tmp_path)) == {*before, "im0-2.jpg", "im1-2.jpg", *LISTS}

    mine = write(tmp_path / "im1-2.jpg", before["im0.jpg"])  # in a drawing's place
    assert "im1-2.jpg" in {row["image_id"] for row in predict(tmp_path, out=tmp_path)}
    assert mine.read_bytes() == before["im0.jpg"] and before.items() <= contents(tmp_path).items()

    write(tmp_path / "mine/detections.json", '["mine"]')
    assert predict(tmp_path / "im0.jpg", out=tmp_path / "mine", status=1) == ["mine"]


def test_a_video_is_drawn_and_listed_frame_by_frame(predict, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 7, (96, 64))
    for frame in range(4):
        writer.write(
            np.array(paint((64, 96), [("red", (8 + 15 * frame, 10, 32 + 15 * frame, 40))]))[..., ::-1].copy()
        )
    writer.release()

    rows = predict(tmp_path / "clip.avi", "detection.max_detections=1", out=tmp_path / "out")

    assert [(row["frame"], row["category_name"]) for row in rows] == [(frame, "red") for frame in range(4)]
    assert [row["bbox"][0] for row in rows] == pytest.approx([8, 23, 38, 53], abs=5)
    drawn = cv2.VideoCapture(str(tmp_path / "out/clip.avi.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (4, 7)


def test_only_confident_boxes_are_drawn_and_counted(predict, tmp_path):
    write_images(tmp_path / "in", {"a": ((200, 300), [("red", (30, 60, 110, 150))]), "b": ((64, 64), [])})
    for name, words in {"all": ["0"], "none": ["1"], "some": ["0.3"], "bare": ["0", "--no-captions"]}.items():
        rows = predict(tmp_path / "in", "--draw-from", *words, out=tmp_path / name)
        counts = list(csv.DictReader((tmp_path / name / "counts.csv").read_text().splitlines()))
        assert [(line["image_id"], line["counted"]) for line in counts] == [
            ("a.png", "objects"),
            ("b.png", "objects"),
        ]
        for line in counts:
            own = [
                row for row in rows if row["image_id"] == line["image_id"] and row["score"] >= float(words[0])
            ]
            names = [row["category_name"] for row in own]
            assert [int(line[key]) for key in ("red", "blue", "total")] == [
                *map(names.count, ("red", "blue")),
                len(own),
            ]
    assert len({Image.open(tmp_path / name / "a.png.jpg").tobytes() for name in ("all", "none", "bare")}) == 3


def test_the_ranking_decodes_no_new_image_again(predict, tmp_path, monkeypatch):
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(3, 200, 300, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(tmp_path / f"{number}.jpg")
    read, read_reduced = [], signatures.read_reduced
    monkeypatch.setattr(
        signatures, "read_reduced", lambda record, *more: read.append(record) or read_reduced(record, *more)
    )
    predict(tmp_path, out=tmp_path / "out")
    assert len(read) == 3 and all(record.source for record in read)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.jpg"], "Name the run"),
        (["a.jpg", "b.jpg"], "Name the run"),
        (["run", "a.jpg", "--out", "drawn.jpg"], "takes a folder"),
        (["run", "a.mp4", "--stride", "0"], "at least 1"),
        (["run", "a.mp4", "--track", "--format", "coco"], "no tracks"),
        (["run", "a.jpg"], "no image or video"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["predict", *words]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [(47, 61), (300, 4200)])
def test_a_drawing_has_its_inputs_size_and_the_speed_is_said(size, predict, tmp_path, capsys):
    write_images(tmp_path / "in", {"a": (size, [])})
    predict(tmp_path / "in", out=tmp_path / "out")
    assert Image.open(tmp_path / "out/a.png.jpg").size == size[::-1]
    assert "frames per second" in capsys.readouterr().out


def test_batches_and_threads_change_no_result_and_a_bad_file_costs_only_itself(predict, tmp_path):
    write_images(tmp_path / "in", scenes(9))
    write(tmp_path / "in/im4-bad.png", "not an image")
    plain = predict(tmp_path / "in", out=tmp_path / "plain", status=1)
    quick = predict(tmp_path / "in", "eval.batch_size=4", "data.workers=2", out=tmp_path / "quick", status=1)
    assert [row["image_id"] for row in quick] == [row["image_id"] for row in plain]
    assert len({row["image_id"] for row in quick}) == 9
    np.testing.assert_allclose(*([row["bbox"] for row in rows] for rows in (quick, plain)), atol=0.02)


def test_no_file_of_a_camera_is_passed_over_in_silence(predict, tmp_path, capsys):
    frames, folder = [np.array(paint((64, 96), [("red", (8, 10, 32, 40))]))] * 8, tmp_path / "in"
    folder.mkdir()
    videos = {"a.H264": "h264", "b.ts": "mpegts", "c.flv": "flv", "d.rec": "mpegts", "e.rec": "mpegts"}
    for name, container in videos.items():
        write_video(folder / name, "h264", frames, container)
    Image.fromarray(frames[0]).save(
        folder / "f.tif", append_images=[Image.fromarray(frames[0])], save_all=True
    )

    rows = predict(folder, folder / "d.rec", "detection.max_detections=1", out=tmp_path / "out")

    expected = [f"{name}#{frame}" for name in list(videos)[:4] for frame in range(8)]
    assert sorted(row["image_id"] for row in rows) == [*expected, "f.tif"]
    shown = capsys.readouterr().out
    assert "no image or video extension: 1 .rec" in shown and "first frame or page" in shown


@pytest.mark.parametrize(
    ("kind", "folders", "hide", "expected"),
    [
        (PureWindowsPath, ["C:/me/photos", "D:/photos", "E:/"], False, ["photos", "photos-2", "input"]),
        (PureWindowsPath, ["C:/me/a", "C:/me/b/c"], True, ["a", "b/c"]),
        (PurePosixPath, ["/home/me/a", "/mnt/b"], False, ["home/me/a", "mnt/b"]),
        (PurePosixPath, ["/home/me/a", "/mnt/b"], True, ["a", "b"]),
    ],
)
def test_inputs_that_are_far_apart_get_distinct_relative_names(kind, folders, hide, expected):
    assert list(name_prefixes(list(map(kind, folders)), hide).values()) == list(map(Path, expected))
