"""The script that checks a GPU, with small scripts in place of the real commands."""

import sys

import pytest

from frcnn.data.dataset import load_for_training
from scripts import gpu_check
from scripts.gpu_check import Part, without_paths
from tests.helpers import settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/ann lee/env/torch/x.py", line 3', 'File "<path>", line 3'),
        (r"Cannot open C:\Users\Ann Lee\data\a.jpg: denied", "Cannot open <path>: denied"),
        (r"in \\server\share\ann", "in <path>"),
        ("data.root=/mnt/patients", "data.root=<path>"),
        ("31.5 images/s in <results>/run, 3 / 4", "31.5 images/s in <results>/run, 3 / 4"),
    ],
)
def test_paths_are_removed(text, expected):
    assert without_paths(text) == expected


def test_the_check_continues_after_a_failure_and_ends_with_a_page(tmp_path, monkeypatch, capsys):
    def parts_of(group, out, args):
        run = out / "run"
        save = f"import pathlib, time; p = pathlib.Path({str(run / 'checkpoints')!r}); p.mkdir(parents=True)"
        yield Part("broken", ["-c", f"open({str(tmp_path / 'private.jpg')!r})"])
        yield Part("train", ["-c", f"{save}; (p / 'step-1.pt').touch(); time.sleep(60)"], run, interrupt=True)
        yield Part("eval", ["-c", "pass"])

    def run_part(part, *rest, real=gpu_check.run_part):
        return real(part._replace(words=["-c", "print('a GPU')"]) if part.name == "machine" else part, *rest)

    monkeypatch.setattr(gpu_check, "parts_of", parts_of)
    monkeypatch.setattr(gpu_check, "run_part", run_part)
    monkeypatch.setattr(sys, "argv", ["gpu_check", str(tmp_path / "out"), "--small", "--only", "tests"])
    assert gpu_check.main() == 1

    page = (tmp_path / "out" / "results.md").read_text("utf-8")
    rows = [line.split(" | ") for line in page.splitlines()[-4:]]
    assert [row[1] for row in rows] == ["passed", "FAILED", "passed", "passed"]
    assert "FileNotFoundError" in page and "private" not in page and tmp_path.name not in page
    assert page in capsys.readouterr().out
    assert not load_for_training(settings(f"data.root={tmp_path / 'out' / 'data' / 'VOC2007'}")).problems
