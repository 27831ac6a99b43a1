from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from frcnn.predict.video import VideoReader, holds_video
from frcnn.predict.video_writer import VideoWriter
from frcnn.utils.errors import UserError
from tests.helpers import paint, write

NOISE = np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype=np.uint8)


def write_video(path, codec="mpeg4", frames=NOISE, container=None, sound_seconds=0, options=None):
    with av.open(str(path), "w", container, options) as file:
        stream = file.add_stream(codec, 30, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if sound_seconds:
            sound = file.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(sound.encode(silence))
        for frame in (*(av.VideoFrame.from_ndarray(each, "rgb24") for each in frames), None):
            file.mux(stream.encode(frame))
    return path


def read(path):
    with closing(VideoReader(path)) as video:
        frames = list(video.frames())
        video.require_whole()
        return frames


def writer(path, rate, pixel_aspect=Fraction(1)):
    return closing(VideoWriter(path, rate, pixel_aspect, "clip"))


def redrawn(path, rate, times):
    """Return the time and the number of each frame that is read back. The grey level gives the number."""
    with writer(path, rate) as video:
        for number, time in enumerate(times):
            video.write(time, np.full((48, 64, 3), 20 * number % 256, np.uint8))
    return [(frame.time, round(frame.pixels.mean() / 20)) for frame in read(path)]


def test_every_frame_keeps_its_own_time(tmp_path):
    shown = redrawn(tmp_path / "a.mp4", 10, [0, 0.1, 0.4, 0.41, 0.6])
    assert [level for _, level in shown] == [0, 1, 2, 3, 4]
    assert [time for time, _ in shown] == pytest.approx([0, 0.1, 0.4, 0.41, 0.6], abs=1e-4)


@pytest.mark.parametrize(("size", "rate"), [((48, 64), 25), ((47, 63), 30000 / 1001)])
def test_the_rate_and_the_length_are_kept_and_the_size_is_made_even(size, rate, tmp_path):
    with writer(tmp_path / "a.mp4", rate) as video:
        for number in range(12):
            video.write(number / rate, np.zeros((*size, 3), np.uint8))
    with closing(VideoReader(tmp_path / "a.mp4")) as video:
        assert [frame.pixels.shape[:2] for frame in video.frames()] == [(48, 64)] * 12
        assert (video.rate, video.length) == (pytest.approx(rate), 12)


@pytest.mark.parametrize("rate", [0.5, 30000 / 1001, 200 / 3, 120000 / 1001, 1000, 90000])
def test_any_rate_keeps_the_duration(rate, tmp_path):
    assert redrawn(tmp_path / "a.mp4", rate, [0, 2, 4])[-1][0] == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.h264", "h264"),
        ("a.ts", "h264"),
        ("a.flv", "flv"),
        ("a.mpg", "mpeg2video"),
        ("caf\udce9.mov", "h264"),
    ],
)
def test_the_formats_of_cameras_are_read_whole_and_at_their_rate(name, codec, tmp_path):
    times = [frame.time for frame in read(write_video(tmp_path / name, codec))]
    assert times == pytest.approx(np.arange(30) / 30, abs=0.001)


def test_sound_that_lasts_longer_than_the_frames_is_no_damage(tmp_path):
    frames = read(write_video(tmp_path / "a.mkv", sound_seconds=3))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 30, abs=0.001)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mpeg4"), ("a.avi", "mjpeg"), ("a.mp4", "mjpeg")])
def test_a_video_that_was_cut_short_is_reported(name, codec, tmp_path):
    data = (path := write_video(tmp_path / name, codec, options={"movflags": "faststart"})).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(UserError, match=r"cut short: only 0.\d of its 1.0 seconds"):
        read(path)


def test_a_video_whose_metadata_is_not_utf_8_is_read(tmp_path):
    path = tmp_path / "clip.avi"
    write_video(path)
    content = path.read_bytes()
    assert b"Lavf" in content  # the start of the encoder's name, which is metadata
    path.write_bytes(content.replace(b"Lavf", "café".encode("latin-1")))
    assert len(read(path)) == len(NOISE)


def test_a_phones_rotation_is_applied(tmp_path):
    data = (path := write_video(tmp_path / "a.mp4")).read_bytes()
    stored, start = read(path)[0].pixels, data.index(b"tkhd") + 44
    quarter_turn_clockwise = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    path.write_bytes(data[:start] + quarter_turn_clockwise + data[start + 36 :])
    np.testing.assert_array_equal(read(path)[0].pixels, np.rot90(stored, -1))


def test_pixels_that_are_not_square_stay_so(tmp_path):
    with writer(tmp_path / "a.mp4", 25, Fraction(4, 3)) as video:
        video.write(0, NOISE[0])
    with closing(VideoReader(tmp_path / "a.mp4")) as video:
        assert video.pixel_aspect == Fraction(4, 3)


def test_a_video_is_told_from_other_files_by_its_content(tmp_path):
    paint((48, 64), []).save(tmp_path / "image", "PNG")
    others = [tmp_path / "image", write(tmp_path / "a.txt", "notes\n" * 500), write(tmp_path / "empty", "")]
    assert holds_video(write_video(tmp_path / "a.bin", container="mpegts"))
    assert not any(map(holds_video, others))


def test_a_video_is_written_as_browsers_need_it(tmp_path):
    with writer(tmp_path / "a.mp4", 25) as video:
        video.write(0, np.full((47, 61, 3), (200, 30, 90), np.uint8))
    with av.open(tmp_path / "a.mp4") as file:
        codec = file.streams[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    data = (tmp_path / "a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    np.testing.assert_allclose(read(tmp_path / "a.mp4")[0].pixels[20, 20], (200, 30, 90), atol=4)


def test_without_an_h264_encoder_a_video_is_still_written(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(av, "codecs_available", {"mpeg4"})
    assert [level for _, level in redrawn(tmp_path / "a.mp4", 25, [0, 0.04])] == [0, 1]
    assert "browsers cannot play" in caplog.text


def test_a_gap_of_a_day_loses_no_frame(tmp_path):
    assert [level for _, level in redrawn(tmp_path / "a.mp4", 25, [0, 0.04, 90000])] == [0, 1, 2]


def test_a_file_that_cannot_be_written_is_a_users_error(tmp_path):
    with pytest.raises(UserError, match="drawing of clip cannot be written"):
        redrawn(tmp_path / "gone/a.mp4", 25, [0])
