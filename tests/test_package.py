import os
import shutil
import subprocess
import sys
import zipfile

from tests.helpers import ROOT, TINY


def test_the_wheel_is_whole_and_trains_by_name_outside_the_checkout(devkit, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("frcnn", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*.*")}
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.replace("frcnn/configs", "configs") for name in wheel.namelist()} >= wanted
        wheel.extractall(site)

    (tmp_path / "mine.yaml").write_text("base: configs/free_anchor.yaml\n")
    program = f"import frcnn.cli.main as cli; assert {str(site)!r} in cli.__file__; exit(cli.main())"
    words = ["train", "mine.yaml", *TINY, f"data.root={devkit / 'VOC2007'}", "train.steps=1"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("runs/mine-*/metrics.json"))) == 1
