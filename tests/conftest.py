import os
from pathlib import Path

import pytest
import torch

from frcnn.training.loop import train
from tests.drawn_shapes import write_mask_dataset, write_rotated_dataset
from tests.helpers import RECIPE, TINY_MASKS, scenes, tiny_config, write_devkit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves, and none may go online


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keep the session's fixtures out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Give each test an empty cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def devkit(tmp_path_factory):
    """A small VOCdevkit folder. Tests only read it."""
    root = tmp_path_factory.mktemp("data") / "VOCdevkit"
    write_devkit(root / "VOC2007", trainval=scenes(12), test=scenes(5, seed=1, prefix="test"))
    write_devkit(root / "VOC2012", trainval=scenes(4, seed=2, prefix="late"))
    return root


@pytest.fixture(scope="session")
def trained(devkit, tmp_path_factory):
    """A run that has learnt to find the coloured rectangles."""
    config = tiny_config(
        f"data.root={devkit}",
        "data.train=VOC2007/trainval",
        "data.val=VOC2007/test",
        "anchors.strides=[4,8]",
        "anchors.sizes=[20,30]",
        "train.steps=240",
        "train.optimizer=adamw",
        "train.lr=0.003",
        "eval.every=20",
    )
    return train(config, tmp_path_factory.mktemp("home") / "runs" / "learnt")


@pytest.fixture(scope="session")
def trained_masks(tmp_path_factory):
    """A run that has learnt the masks of drawn shapes."""
    return _train_on_shapes(write_mask_dataset, tmp_path_factory.mktemp("masks"), *TINY_MASKS)


@pytest.fixture(scope="session")
def trained_rotated(tmp_path_factory):
    """A run that has learnt to find rotated rectangles, in images that were turned at random."""
    turns = ["augment.quarter_turns=1", "train.steps=250"]
    return _train_on_shapes(write_rotated_dataset, tmp_path_factory.mktemp("rotated"), "task=rotated", *turns)


def _train_on_shapes(write_dataset, home, *overrides):
    write_dataset(home / "data", train=24)
    config = tiny_config(
        *RECIPE,
        f"data.root={home / 'data'}",
        *("anchors.strides=[4,8]", "anchors.sizes=[20,30]", "proposal_target.positive_fraction=0.5"),
        *(
            "train.steps=150",
            "train.optimizer=muon",
            "train.lr=0.003",
            "train.checkpoint_epochs=99",
            "eval.every=0",
        ),
        *overrides,
    )
    return train(config, home / "runs" / "learnt")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that docs/development.md describes."""
    if not os.environ.get("FRCNN_DATA"):
        pytest.skip("FRCNN_DATA is not set")
    return Path(os.environ["FRCNN_DATA"]).resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Captured output is never shown, and xdist cannot send file names that are not UTF-8."""
    report = yield
    report.sections.clear()
    return report
