import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.cli.main import main
from frcnn.config import load_config, with_settings
from frcnn.training import checkpoints
from frcnn.training.loop import train
from frcnn.training.trainer import Trainer
from frcnn.utils.errors import RunStopped, UserError
from frcnn.weights.run_folder import RunFolder
from tests.helpers import ROOT, TINY, scenes, tiny_config, voc_xml, write, write_devkit

RECIPE = [
    *("train.steps=14", "train.log_every=1", "train.ema=0.9", "train.accumulate=2", "anchors=auto"),
    *("augment.multi_scale=[1,1.5]", "augment.scale_jitter=[0.8,1.3]", "augment.color_jitter=0.2"),
]


def config_for(root, *overrides):
    return tiny_config(f"data.root={root}", *RECIPE, *overrides)


def at_step(number, action):
    return lambda task, done, total, detail="": action() if (task, done) == ("Training", number) else None


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def assert_same_weights(run, expected):
    torch.testing.assert_close(load_file(run.weights), load_file(expected.weights), atol=0, rtol=0)


@pytest.fixture(scope="module")
def unbroken(devkit, tmp_path_factory):
    return train(config_for(devkit / "VOC2007"), tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def stopped_once(devkit, tmp_path_factory):
    """A run that was stopped in its second epoch, with checkpoints at steps 6 and 9."""
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(RunStopped, match="SIGTERM"):
        train(config_for(devkit / "VOC2007"), folder, progress=at_step(8, terminate), resume=True)
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return RunFolder(shutil.copytree(stopped_once, tmp_path / "run"))


@pytest.fixture
def data(devkit, tmp_path):
    return shutil.copytree(devkit / "VOC2007", tmp_path / "moved")


def test_a_resumed_run_is_bit_identical_with_other_workers_and_moved_data(stopped, unbroken, data):
    train(config_for(data, "data.workers=2"), stopped.path, resume=True)
    assert_same_weights(stopped, unbroken)
    assert stopped.metrics.read_text() == unbroken.metrics.read_text()
    assert "Resuming after step 9" in stopped.log.read_text()
    assert "data.workers: 0 -> 2" in stopped.log.read_text()
    assert [path.name for path in sorted(stopped.checkpoints.iterdir())] == [
        "step-000000012.pt",
        "step-000000014.pt",
    ]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_other_optimisers_resume_exactly_too(optimizer, data, tmp_path):
    config = config_for(data, f"train.optimizer={optimizer}", "train.steps=5", "anchors=fpn")
    with pytest.raises(RunStopped):
        train(config, tmp_path / "a", progress=at_step(2, terminate))
    assert_same_weights(train(config, tmp_path / "a", resume=True), train(config, tmp_path / "b"))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:1000], lambda data: data[:90000] + bytes(900 * [7]) + data[90900:], lambda _: b""],
)
def test_a_damaged_checkpoint_falls_back_and_the_curve_stays_unbroken(damage, stopped, unbroken, data):
    newest = checkpoints.checkpoint_files(stopped.checkpoints)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    train(config_for(data), stopped.path, resume=True)
    assert_same_weights(stopped, unbroken)
    assert "step-000000009.pt is damaged" in stopped.log.read_text()
    curves = (EventAccumulator(str(run.path)).Reload().Scalars("loss/total") for run in (stopped, unbroken))
    got, expected = ([(point.step, point.value) for point in curve] for curve in curves)
    assert got == expected


def test_a_checkpoint_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format_version": 1, "model": Trap()}, tmp_path / "step-000000001.pt")
    assert checkpoints.load_newest_checkpoint(tmp_path) is None
    assert not (tmp_path / "ran").exists()


def test_without_a_whole_checkpoint_the_weights_are_not_overwritten(stopped, data):
    shutil.rmtree(stopped.checkpoints)
    with pytest.raises(UserError, match="would overwrite"):
        train(config_for(data), stopped.path, resume=True)


def test_a_finished_run_is_left_as_it_is_also_without_its_checkpoints(unbroken, data, tmp_path):
    run = RunFolder(shutil.copytree(unbroken.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoints)
    files = run.weights, run.config, run.record, run.metrics
    before = [path.stat().st_mtime_ns for path in files]
    train(config_for(data), run.path, resume=True)
    write_devkit(data, val=scenes(2, seed=5, prefix="val"))
    for change in (["data.train=trainval", "data.val=val"], ["detection.nms_iou=0.3"]):
        with pytest.raises(UserError, match=r"(?s)has finished.*frcnn eval"):
            train(config_for(data, *change), run.path, resume=True)
    assert [path.stat().st_mtime_ns for path in files] == before


def test_validation_labels_set_no_limit(tmp_path):
    crowded = {
        "crowded": (
            (64, 96),
            [("red", (x, y, x + 4, y + 4)) for x in range(0, 90, 6) for y in range(0, 60, 6)],
        )
    }
    write_devkit(tmp_path / "data", train=scenes(2), val=crowded)
    run = train(tiny_config(f"data.root={tmp_path / 'data'}", "train.steps=1"), tmp_path / "run")
    assert "max_detections: 100" in run.config.read_text()
    assert "150 objects" in run.log.read_text()


def test_a_changed_setting_or_dataset_is_named_and_refused(stopped, data):
    write(data / "Annotations/im1.xml", voc_xml((64, 96), [("red", (5, 5, 9, 9))]))
    shutil.copy(data / "JPEGImages/im4.png", data / "JPEGImages/im5.png")
    write_devkit(data, trainval=scenes(1, prefix="new"))
    write(data / "ImageSets/Main/trainval.txt", "\n".join([*list(scenes(11)), "new0"]))
    config_before = stopped.config.read_text()
    with pytest.raises(UserError) as error:
        train(config_for(data, "train.lr=0.5", "train.accumulate=1"), stopped.path, resume=True)
    for text in (
        "train.lr: null -> 0.5",
        "train.accumulate: 2 -> 1",
        "added: new0",
        "removed: im11",
        "other labels or pixels: im1, im5",
    ):
        assert text in str(error.value)
    assert stopped.config.read_text() == config_before


def test_a_setting_that_the_command_no_longer_gives_is_a_change_too(stopped, data):
    without_ema = tiny_config(f"data.root={data}", *(each for each in RECIPE if "ema" not in each))
    with pytest.raises(UserError, match=r"train\.ema: 0\.9 -> null"):
        train(without_ema, stopped.path, resume=True)


def test_only_a_run_from_another_release_resumes_after_a_default_has_changed(stopped, data, monkeypatch):
    config = config_for(data)
    defaults_now = with_settings(config, {"train.beta2": 0.5})  # a value that the user did not state
    with pytest.raises(UserError, match=r"train\.beta2: .* -> 0\.5"):
        train(defaults_now, stopped.path, resume=True)
    monkeypatch.setattr("frcnn.training.changes.__version__", "99.0")
    with pytest.raises(UserError, match=r"train\.ema: 0\.9 -> 0\.8"):
        train(config_for(data, "train.ema=0.8"), stopped.path, resume=True)
    train(defaults_now, stopped.path, resume=True)
    assert stopped.metrics.exists() and load_config(stopped.config).train.beta2 == config.train.beta2


def test_checkpoints_are_written_by_time_too(data, tmp_path):
    run = train(config_for(data, "train.steps=3", "train.checkpoint_minutes=1e-9"), tmp_path / "run")
    assert run.log.read_text().count("Saved step") == 3


def test_a_full_disk_in_a_save_leaves_a_run_that_resumes(stopped, unbroken, data, monkeypatch):
    def half_then_full(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        if path.parent.name == "checkpoints":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    write_bytes = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", half_then_full)
        with pytest.raises(RunStopped, match="is full"):
            train(config_for(data), stopped.path, resume=True)
    assert len(list(stopped.checkpoints.iterdir())) == 2
    assert_same_weights(train(config_for(data), stopped.path, resume=True), unbroken)


def test_an_image_that_goes_bad_is_named_and_the_run_resumes_once_it_is_back(stopped, unbroken, data):
    image = data / "JPEGImages/test2.png"
    whole = image.read_bytes()
    with pytest.raises(RunStopped, match=r"test2\.png: unreadable"):
        train(
            config_for(data), stopped.path, progress=at_step(10, lambda: image.write_text("x")), resume=True
        )
    image.write_bytes(whole)
    assert_same_weights(train(config_for(data), stopped.path, resume=True), unbroken)


def test_running_out_of_memory_names_the_settings(stopped, data, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RunStopped, match=r"Out of memory.*train\.accumulate.*input\.short_side"):
        train(config_for(data), stopped.path, resume=True)


def poison(monkeypatch, steps):
    step = Trainer.step

    def poisoned(trainer, parts):
        if trainer.steps_done + 1 in steps:
            parts = [batch._replace(images=batch.images * torch.nan) for batch in parts]
        return step(trainer, parts)

    monkeypatch.setattr(Trainer, "step", poisoned)


def test_one_bad_step_is_skipped_and_logged_with_its_images(data, tmp_path, monkeypatch):
    poison(monkeypatch, {3})
    run = train(config_for(data, "train.log_every=10", "train.steps=7"), tmp_path / "run")
    (line,) = [line for line in run.log.read_text().splitlines() if "was skipped" in line]
    assert "Step 3 " in line and line.count(".png") == 2
    assert all(tensor.isfinite().all() for tensor in load_file(run.weights).values())


def test_repeated_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    poison(monkeypatch, range(8, 99))
    with pytest.raises(UserError, match=r"steps 8 to 15 were not finite.*train\.lr"):
        train(config_for(data, "train.steps=40"), tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000006.pt"]


def test_ctrl_c_saves_and_prints_a_command_that_resumes_and_the_folder_is_held_meanwhile(
    data, tmp_path, capsys
):
    words = [
        str(ROOT / "configs/custom.yaml"),
        *TINY,
        f"data.root={data}",
        "data.workers=1",
        "train.steps=150",
    ]
    process = subprocess.Popen(
        [sys.executable, ROOT / "tools/train.py", *words, "eval.every=0"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    while not (saved := list(tmp_path.glob("runs/*/checkpoints"))):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGSTOP)
    second = main(["train", *words, "--out", str(saved[0].parent), "--resume"])
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does, to the workers too
    os.killpg(process.pid, signal.SIGCONT)
    said = process.communicate(timeout=120)[1]

    assert second == 1 and "Another training is using" in capsys.readouterr().err
    assert process.returncode == 130 and "Traceback" not in said
    subprocess.run(shlex.split(said.splitlines()[-1]), cwd=tmp_path, check=True, timeout=300)
    assert (saved[0].parent / "metrics.json").exists()


def test_a_bare_resume_finds_its_configs_newest_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [
        "train",
        str(ROOT / "configs/custom.yaml"),
        *TINY,
        f"data.root={data}",
        "train.steps=1",
        "--resume",
    ]
    assert main(words) == main(words) == 0
    (run,) = Path("runs").iterdir()
    assert main(["train", str(run / "config.yaml"), "--resume"]) == 0
    assert (run / "train.log").read_text().count("has finished already") == 2
