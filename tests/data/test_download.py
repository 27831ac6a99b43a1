import hashlib
import io
import shutil
import socket
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from frcnn.config import load_config
from frcnn.data.discovery import transfer
from frcnn.data.discovery.download import Archive, archives_for, fetch_coco_weights, fetch_missing
from frcnn.data.discovery.transfer import Checksum
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from tests.helpers import ROOT, write


class Handler(BaseHTTPRequestHandler):
    """Serves `served/`. Each of the server's `faults` has an error status, or how many bytes to send."""

    def do_GET(self):
        file, fault = Path("served", self.path[1:]), self.server.faults.pop(0) if self.server.faults else {}
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        if "status" in fault or not file.exists():
            return self.send_error(fault.get("status", 404))
        start = start if self.server.resumes else 0
        if not (content := file.read_bytes()[start:]):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: fault.get("bytes")])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """On loopback, with an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transfer, "PAUSE_SECONDS", (0, 0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.starts, server.resumes = [], [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def archive(server):
    write(Path("served/Kit/Set/list.txt"), "a")
    write(Path("served/Kit/Set/a.xml"), "<annotation/>")
    with tarfile.open("served/kit.tar", "w") as tar:
        tar.add("served/Kit", "Kit")
    md5 = Checksum("md5", hashlib.md5(Path("served/kit.tar").read_bytes()).hexdigest())
    return Archive(
        f"http://127.0.0.1:{server.server_port}/kit.tar", md5, "Kit/Set", Path("data/set"), "list.txt"
    )


def left_in_data():
    return [path.name for path in Path("data").iterdir() if path.suffix != ".lock"]


@pytest.fixture
def unreachable(archive):
    with socket.socket() as closed:  # bound, and so ours, but not listening
        closed.bind(("127.0.0.1", 0))
        yield archive._replace(url=f"http://127.0.0.1:{closed.getsockname()[1]}/kit.tar")


def test_an_archive_is_fetched_once_with_progress_and_overwrites_nothing(archive):
    write(Path("data/set/a.xml"), "mine")
    calls = []
    for _ in range(2):
        fetch_missing([archive], lambda task, done, total, detail="": calls.append(done == total))
    assert calls.count(True) == 1
    assert (Path("data/set/list.txt").read_text(), Path("data/set/a.xml").read_text()) == ("a", "mine")
    assert left_in_data() == ["set"]


def test_a_wrong_checksum_leaves_nothing(archive):
    with pytest.raises(UserError, match="damaged"):
        fetch_missing([archive._replace(checksum=Checksum("md5", "0" * 32))], silent)
    assert not left_in_data()


@pytest.mark.parametrize(
    ("faults", "resumes", "starts"),
    [
        ([{"status": 503}] * 2, True, [0, 0, 0]),
        ([{"bytes": 100}] * 5, True, [0, 100, 200, 300, 400, 500]),
        ([{"bytes": 100}], False, [0, 100]),
    ],
)
def test_a_broken_download_is_retried_from_where_it_broke(faults, resumes, starts, archive, server):
    server.faults, server.resumes = list(faults), resumes
    fetch_missing([archive], silent)
    assert (server.starts, Path("data/set/a.xml").read_text()) == (starts, "<annotation/>")


def test_the_next_command_resumes_what_this_one_gave_up(archive, server):
    server.faults = [{"bytes": 700}, *[{"status": 503}] * 3]
    with pytest.raises(UserError, match="Service Unavailable"):
        fetch_missing([archive], silent)
    fetch_missing([archive], silent)
    assert (server.starts[4:], left_in_data()) == ([700], ["set"])


@pytest.mark.parametrize("stale", [b"another file", bytes(50_000)], ids=["short", "long"])
def test_a_stale_partial_file_is_replaced(stale, archive, server):
    write(Path("data/.kit.tar.partial"), stale)
    fetch_missing([archive], silent)
    assert (server.starts, left_in_data()) == ([len(stale), 0], ["set"])


@pytest.mark.parametrize("first", ["down", "missing", "login.html"])
def test_a_mirror_stands_in(first, archive, unreachable):
    write(Path("served/login.html"), "Sign in")
    url = unreachable.url if first == "down" else archive.url.replace("kit.tar", first)
    fetch_missing([archive._replace(url=url, mirrors=(archive.url,))], silent)
    assert Path("data/set/list.txt").read_text() == "a"


def test_nothing_is_unpacked_outside_the_folder(archive, tmp_path):
    def add(name, **fields):
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        with tarfile.open("served/kit.tar", "a") as tar:
            tar.addfile(member, io.BytesIO())

    add("Kit/Set/link", type=tarfile.SYMTYPE, linkname=str(tmp_path))
    add("Kit/Set/link/escaped")
    fetch_missing([archive._replace(checksum=None)], silent)
    assert not Path("data/set/link").is_symlink()
    linked = Path("served/kit.tar").read_bytes()
    for name in ("../../escaped", str(tmp_path / "escaped")):
        write(Path("served/kit.tar"), linked)
        add(name)
        with pytest.raises(UserError, match="damaged"):
            fetch_missing([archive._replace(checksum=None, target=Path("data/other"))], silent)
    assert not (tmp_path / "escaped").exists()


def test_offline_the_error_says_what_to_put_where_and_that_works(unreachable):
    with pytest.raises(UserError, match=r"kit\.tar\n +as data.kit\.tar"):
        fetch_missing([unreachable], silent)
    shutil.copy("served/kit.tar", "data/kit.tar")
    fetch_missing([unreachable], silent)
    assert Path("data/set/a.xml").exists()


@pytest.mark.parametrize(
    ("name", "overrides", "files"),
    [
        ("voc", [], ["VOCtrainval_06-Nov-2007.tar", "VOCtest_06-Nov-2007.tar"]),
        (
            "voc0712",
            [],
            ["VOCtrainval_06-Nov-2007.tar", "VOCtrainval_11-May-2012.tar", "VOCtest_06-Nov-2007.tar"],
        ),
        ("bccd", [], ["d272fb14cdff6e473fafeeeba32aba5f560e9e43.tar.gz"]),
        ("voc", ["data.root=elsewhere"], []),
    ],
)
def test_what_each_config_downloads(name, overrides, files):
    config = load_config(ROOT / "configs" / f"{name}.yaml", overrides)
    assert [archive.local.name for archive in archives_for(config.data)] == files


def test_coco_weights_are_fetched_only_to_their_default_and_only_whole(archive):
    right, wrong = f"coco-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth", "coco-00000000.pth"
    urls = {name: archive.url.replace("kit.tar", name) for name in (right, wrong)}
    for name in urls:
        write(Path("served", name), "weights")
    fetch_coco_weights(Path("elsewhere", right), silent, urls[right])
    fetch_coco_weights(Path("data", right), silent, urls[right])
    with pytest.raises(UserError, match="damaged"):
        fetch_coco_weights(Path("data", wrong), silent, urls[wrong])
    assert left_in_data() == [right] and not Path("elsewhere").exists()
