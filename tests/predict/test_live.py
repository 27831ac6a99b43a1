"""Cameras and streams. Every stream here is served by the test itself, on the loopback address."""

import base64
import io
import json
import signal
import threading
import time
import traceback
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.predict import live
from frcnn.predict.addresses import as_address
from frcnn.predict.frames import open_video
from tests.helpers import paint, write
from tests.predict.test_video import read, write_video

SCENE = paint((64, 96), [("red", (8, 10, 32, 40))])


class Handler(BaseHTTPRequestHandler):
    """Serves the server's `file`, or else a camera that sends the next of its `sessions` and hangs up."""

    def do_GET(self):
        server = self.server
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'admin:hunter2').decode()}":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        if not (server.file or server.sessions):
            return self.send_error(503)
        self.send_response(200)
        if server.file:
            self.send_header("Content-Length", str(len(server.file)))
            self.end_headers()
            return self.wfile.write(server.file)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        SCENE.save(jpeg := io.BytesIO(), "JPEG", quality=95)
        header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
        with suppress(ConnectionError):
            for _ in range(server.sessions.pop(0)):
                self.wfile.write(header + jpeg.getvalue() + b"\r\n")
                time.sleep(0.005)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(live, "PAUSE", 0.02)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.file, server.sessions = None, []
        server.url = f"http://admin:hunter2@127.0.0.1:{server.server_port}/live?pwd=hunter2"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_results_come_at_once_and_ctrl_c_is_the_normal_end(server, trained, tmp_path, caplog):
    server.sessions, seen = [10**5, 10**5], []

    def watch(task, done, total, detail=""):
        seen.append({row["frame"] for row in json.loads((tmp_path / "detections.json").read_text())})
        if len(seen[-1]) >= 4:
            signal.raise_signal(signal.SIGINT)

    with caplog.at_level("DEBUG"):
        frcnn.predict(trained.path, server.url, "eval.batch_size=8", out=tmp_path, track=True, progress=watch)

    name, first = f"http://127.0.0.1:{server.server_port}", (tmp_path / "detections.json").read_text()
    assert {1, 2, 3, 4} <= set(map(len, seen))
    assert {row["file_name"] for row in json.loads(first)} == {name}
    assert json.loads(first)[0]["time"] == pytest.approx(time.time(), abs=300)
    assert (tmp_path / "counts.csv").read_text().splitlines()[1:] == [f"{name},tracks,0,0,1,1"]
    assert len(read(next(tmp_path.glob("*.mp4")))) == 4
    written = [path.name.encode() + path.read_bytes() for path in tmp_path.iterdir()]
    assert not any(b"hunter2" in each for each in [*written, caplog.text.encode()])

    frcnn.predict(trained.path, server.url, out=tmp_path, progress=watch)
    assert (tmp_path / "detections.json").read_text() == first and (tmp_path / "detections-2.json").exists()


def test_late_frames_are_dropped_and_a_broken_stream_is_reopened(server):
    server.sessions, numbers = [100, 100], []
    with (
        pytest.raises(frcnn.UserError, match="did not return within 2 seconds"),
        closing(open_video(as_address(server.url), 2)) as video,
    ):
        for frame in video.frames():
            numbers.append(frame.number)
            time.sleep(0.1)
    assert numbers == sorted(set(numbers)) and numbers[-1] == 199 and len(numbers) < 150


def test_the_frames_of_a_stream_that_breaks_are_still_prelabelled(server, trained, tmp_path):
    server.sessions = [60]
    with pytest.raises(frcnn.UserError, match="could not be read"):
        frcnn.predict(trained.path, server.url, out=tmp_path, format="yolo", stride=20, reconnect=0)
    assert 1 <= len(list(tmp_path.glob("images/*.jpg"))) == len(list(tmp_path.glob("labels/*.txt"))) <= 3


@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_a_video_file_at_a_url_is_read_whole_and_once(name, server, trained, tmp_path):
    server.file = write_video(tmp_path / name, "h264", [np.array(SCENE)] * 6).read_bytes()
    assert [each.frame for each in frcnn.load(trained.path)(server.url)] == list(range(6))


def test_no_error_shows_the_password(server, trained, tmp_path, capsys):
    run, wrong = str(trained.path), server.url.replace("admin", "root")
    mistyped = [wrong.replace("://", ":/"), wrong.replace("http", "htp"), wrong.removeprefix("http://")]
    for words in ([run, wrong], [wrong, run], [run, wrong, run], *([run, each] for each in mistyped)):
        assert main(["predict", *words, "--out", str(tmp_path / "out"), "--verbose"]) == 1
    shown = "".join(capsys.readouterr())
    assert "401 Unauthorized" in shown and "hunter2" not in shown and not list(tmp_path.iterdir())
    for given in (wrong, [wrong]):
        with pytest.raises(frcnn.UserError) as raised:
            frcnn.load(run)(given)
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (" RTSP://admin:se@cret@camera.test:554/live", "rtsp://camera.test:554"),
        ("rtsp://camera.test/user=admin_password=secret", "rtsp://camera.test"),
        ("rtsp://admin:se/cret@camera.test/live", "rtsp://stream"),
        ("http://camera.test?pwd=se@cret", "http://stream"),
        ("rtsp://admin:secret", "rtsp://stream"),
        ("srt://[::1]:9000?passphrase=secret", "srt://[::1]:9000"),
        ("/dev/video2", "camera 2"),
        ("0", "camera 0"),
    ],
)
def test_an_address_is_named_without_its_secrets(given, name):
    assert as_address(given).name == name and "cret" not in repr(as_address(given))


@pytest.mark.parametrize(
    ("scheme", "flags"), [("rtsp", "prefer_tcp"), ("RTSPS", "prefer_tcp"), ("rtmp", None), ("http", None)]
)
def test_only_rtsp_streams_are_asked_to_use_tcp(scheme, flags, monkeypatch):
    options = []

    def refuse(_, container_options, **__):
        options.append(container_options)
        raise av.FFmpegError(111, "Connection refused")

    monkeypatch.setattr(av, "open", refuse)
    with pytest.raises(frcnn.UserError, match="Connection refused"):
        open_video(as_address(f"{scheme}://127.0.0.1/live"))
    assert [each.get("rtsp_flags") for each in options] == [flags]


def test_a_camera_is_read_by_its_number_unless_a_file_has_that_name(trained, tmp_path, monkeypatch):
    released = threading.Event()

    class Capture:
        def __init__(self, number):
            self.works = number == 3

        def read(self):
            time.sleep(0.01)
            return self.works, np.array(SCENE)[..., ::-1].copy() if self.works else None

        def get(self, _):
            return 0

        def release(self):
            released.set()

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    detector = frcnn.load(trained.path)
    with closing(detector(3)) as predictions:
        assert [next(predictions).names[0] for _ in range(2)] == ["red", "red"]
    assert released.wait(5)
    with pytest.raises(frcnn.UserError, match="camera 4 cannot be opened"):
        detector(4)
    monkeypatch.chdir(write(tmp_path / "3", "a file").parent)
    assert as_address("3") is None
