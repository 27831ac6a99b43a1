import struct
from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from frcnn.predict.video import VideoReader, VideoWriter
from frcnn.utils.errors import UserError


def write_video(path, codec="mp4v", frames=30):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 30, (64, 48))
    for frame in np.random.default_rng(0).integers(256, size=(frames, 48, 64, 3), dtype=np.uint8):
        writer.write(frame)
    writer.release()
    return path


def read(path):
    with closing(VideoReader(path)) as video:
        frames = list(video.frames())
        video.require_whole()
        return list(zip(video.times, frames, strict=True))


def redrawn(path, rate, times):
    """The grey level of each frame written, from frames that get 20 levels lighter each."""
    with closing(VideoWriter(path, rate)) as writer:
        for number, time in enumerate(times):
            writer.write(time, np.full((48, 64, 3), 20 * number % 256, np.uint8))
    return [(time, round(frame.mean() / 20)) for time, frame in read(path)]


def test_every_frame_keeps_its_own_time(tmp_path):
    shown = redrawn(tmp_path / "a.mp4", 10, [5.0, 5.1, 5.4, 5.41, 5.6])
    assert [level for _, level in shown] == [0, 1, 2, 3, 4]
    assert [time for time, _ in shown] == pytest.approx([0, 0.1, 0.4, 0.41, 0.6], abs=1e-4)


@pytest.mark.parametrize(("size", "rate"), [((48, 64), 25), ((47, 61), 30000 / 1001)])
def test_the_size_the_rate_and_the_length_are_kept(size, rate, tmp_path):
    with closing(VideoWriter(tmp_path / "a.mp4", rate)) as writer:
        for number in range(12):
            writer.write(number / rate, np.zeros((*size, 3), np.uint8))
    with closing(VideoReader(tmp_path / "a.mp4")) as video:
        assert [frame.shape[:2] for frame in video.frames()] == [size] * 12
        assert (video.rate, video.length) == (pytest.approx(rate), 12)


@pytest.mark.parametrize("rate", [0.5, 30000 / 1001, 200 / 3, 120000 / 1001, 1000, 90000])
def test_any_rate_keeps_the_duration(rate, tmp_path):
    assert redrawn(tmp_path / "a.mp4", rate, [0, 2, 4])[-1][0] == pytest.approx(4, abs=0.02)


def test_a_stated_duration_that_is_the_sounds_loses_no_frame(tmp_path):
    data = (path := write_video(tmp_path / "a.mkv")).read_bytes()
    duration = b"\x44\x89\x88" + struct.pack(">d", 1000)
    assert duration in data
    path.write_bytes(data.replace(duration, duration[:3] + struct.pack(">d", 3000)))
    assert [time for time, _ in read(path)] == pytest.approx(np.arange(30) / 30, abs=0.001)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mp4v"), ("a.avi", "MJPG")])
def test_a_video_that_was_cut_short_is_named(name, codec, tmp_path):
    data = (path := write_video(tmp_path / name, codec)).read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(UserError, match=r"cut short: only 0.\d of its 1.0 seconds"):
        read(path)


def test_pixels_that_are_not_square_stay_so(tmp_path):
    frame = np.zeros((48, 64, 3), np.uint8)
    with closing(VideoWriter(tmp_path / "a.mp4", 25, Fraction(4, 3))) as writer:
        writer.write(0, frame)
    with (
        closing(VideoReader(tmp_path / "a.mp4")) as video,
        closing(video.writer(tmp_path / "b.mp4")) as writer,
    ):
        writer.write(0, frame)
    with av.open(tmp_path / "b.mp4") as drawn:
        assert drawn.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_what_the_encoder_refuses_is_a_users_error(tmp_path):
    with pytest.raises(UserError, match="cannot be written"):
        redrawn(tmp_path / "a.mp4", 25, [0, 0.04, 90000])
