import hashlib
import shutil
import socket
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from frcnn.config import load_config
from frcnn.data.download import Archive, archives_for, fetch_coco_weights, fetch_missing
from frcnn.errors import UserError
from frcnn.progress import silent
from tests.helpers import ROOT, write


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """An archive on a loopback server, with an empty working directory."""
    served = tmp_path / "served"
    write(served / "Kit/Set/list.txt", "a")
    write(served / "Kit/Set/a.xml", "<annotation/>")
    with tarfile.open(served / "kit.tar", "w") as tar:
        tar.add(served / "Kit", "Kit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        md5 = hashlib.md5((served / "kit.tar").read_bytes()).hexdigest()
        yield Archive(
            f"http://127.0.0.1:{server.server_port}/kit.tar", md5, "Kit/Set", Path("data/set"), "list.txt"
        )
        server.shutdown()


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
    assert calls == [True]
    assert (Path("data/set/list.txt").read_text(), Path("data/set/a.xml").read_text()) == ("a", "mine")
    assert list(Path("data").iterdir()) == [Path("data/set")]


def test_a_wrong_checksum_leaves_nothing(archive):
    with pytest.raises(UserError, match="damaged"):
        fetch_missing([archive._replace(md5="0" * 32)], silent)
    assert not list(Path("data").iterdir())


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
    assert list(Path().glob("[de]*/*")) == [Path("data", right)]
