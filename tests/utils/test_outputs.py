import multiprocessing
import ntpath
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs, written_by_frcnn


def test_a_file_is_frcnns_until_it_is_edited_and_also_in_a_copy(tmp_path):
    for name in ("a b.jpg", "caf\udce9.jpg", "edited.jpg", "gone.jpg"):
        Outputs("predict").write(tmp_path / "out" / name, "drawn")
    (tmp_path / "out/edited.jpg").write_text("DRAWN")
    (tmp_path / "out/mine.jpg").write_text("drawn")
    (tmp_path / "out/gone.jpg").unlink()
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    assert written_by_frcnn(copy) == {"a b.jpg", "caf\udce9.jpg"}
    assert written_by_frcnn(tmp_path) == set()


def test_the_first_releases_ledger_is_read(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("deep/a b.jpg", "edited.jpg"):
        (tmp_path / name).write_text("drawn")
    (tmp_path / ".frcnn-predict").write_text("deep/a%20b.jpg 5 1\nedited.jpg 4 1\ngone.jpg 5 1\ncut")
    assert written_by_frcnn(tmp_path) == {"deep/a b.jpg"}


def test_a_folder_is_refused_unless_the_same_call_wrote_its_files(tmp_path):
    def call(command, *inputs):
        outputs = Outputs(command, inputs)
        outputs.write(outputs.claim_folder(tmp_path, ["*.json"]) / "r.json", f"{command} {inputs}")

    call("eval", "a")
    call("eval", "a")
    for words, message in (
        (["eval", "b"], "other inputs"),
        (["predict", "a"], "not written by `predict`"),
    ):
        with pytest.raises(UserError, match=message):
            call(*words)
    assert (tmp_path / "r.json").read_text() == "eval ('a',)"


def test_a_named_file_gets_the_newest_results_and_the_earlier_ones_are_kept(tmp_path):
    (tmp_path / "m.json").touch()  # as mktemp leaves it
    for inputs in "aabc":
        outputs = Outputs("eval", [inputs])
        outputs.write(outputs.claim_file(tmp_path / "m.json", "--json"), inputs)
    found = {path.name: path.read_text() for path in tmp_path.glob("*.json")}
    assert found == {"m.json": "c", "m-earlier.json": "a", "m-earlier-2.json": "b"}
    assert written_by_frcnn(tmp_path) == set(found)


def test_a_default_name_that_is_taken_gets_a_number_and_moves_with_its_run(tmp_path):
    def call(run, *settings):
        outputs = Outputs("explain", [run / "weights", *settings])
        outputs.write(path := outputs.claim_default(run / "report.html"), "page")
        return path.name

    (run := tmp_path / "run").mkdir()
    (run / "report.html").write_text("mine")
    assert [call(run), call(run, "b"), call(run)] == ["report-2.html", "report-3.html", "report-2.html"]
    run = run.rename(tmp_path / "moved")
    assert call(run, "b") == "report-3.html"
    assert (run / "report.html").read_text() == "mine"


def test_a_link_to_a_users_file_and_a_path_below_a_file_are_refused(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "link.json").symlink_to("mine")
    for name, message in (("link.json", "would be replaced"), ("mine/m.json", "not a folder")):
        with pytest.raises(UserError, match=message):
            Outputs("check").claim_file(tmp_path / name, "--json")


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    Outputs("check").write(tmp_path / "r", "whole")
    with pytest.raises(KeyboardInterrupt), Outputs("check").writing(tmp_path / "r") as scratch:
        scratch.write_text("ha")
        raise KeyboardInterrupt
    assert {path.name for path in tmp_path.iterdir()} == {"r", ".frcnn-outputs", ".frcnn-outputs.lock"}
    assert (tmp_path / "r").read_text() == "whole"


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def test_unfinished_work_replaces_nothing_and_a_finished_result_replaces_it(tmp_path):
    def interrupted(text):
        with pytest.raises(KeyboardInterrupt), Outputs("predict").writing(tmp_path / "r.txt", True) as file:
            file.write_text(text)
            raise KeyboardInterrupt

    Outputs("predict").write(tmp_path / "r.txt", "whole")
    for text in ("who", "w", "who"):
        interrupted(text)
    assert visible(tmp_path) == {"r.txt": "whole", "r.partial.txt": "who", "r.partial-2.txt": "w"}

    (tmp_path / "r.partial.txt").write_text("edited")
    with Outputs("predict").writing(tmp_path / "r.txt", True) as file:
        file.write_text("new")
    assert visible(tmp_path) == {"r.txt": "new", "r.partial.txt": "edited"}


def write_in_every_way(folder, number):
    text = f"{number:02}" * 5000
    for name, inputs in ((f"{number}.txt", []), ("same.txt", []), ("kept.json", [str(number)])):
        outputs = Outputs("save", inputs)
        outputs.write(folder / name if inputs else outputs.claim_file(folder / name, "file"), text)
    write_atomically(folder / "atomic.bin", text)
    return text


FORKED = partial(
    ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork" if os.name == "posix" else None)
)


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, FORKED])
def test_writers_at_the_same_time_neither_mix_nor_lose_their_files(pool, tmp_path):
    with pool(4) as workers:
        texts = list(workers.map(partial(write_in_every_way, tmp_path), range(24)))
    found = visible(tmp_path)
    assert [found[f"{number}.txt"] for number in range(24)] == texts
    assert found["same.txt"] in texts and found["atomic.bin"] in texts
    assert sorted(text for name, text in found.items() if name.startswith("kept")) == texts
    assert written_by_frcnn(tmp_path) == found.keys() - {"atomic.bin"}


def test_an_input_may_be_on_another_windows_drive(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda path, start: ntpath.relpath(f"C:{path}", f"D:{start}"))
    for _ in range(2):
        outputs = Outputs("predict", [tmp_path / "photos"])
        outputs.write(outputs.claim_folder(tmp_path / "out", ["*.json"]) / "r.json", "[]")
    with pytest.raises(UserError, match="other inputs"):
        Outputs("predict", [tmp_path / "others"]).claim_folder(tmp_path / "out", ["*.json"])
