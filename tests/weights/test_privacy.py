"""Weights hold nothing of the user's images, labels, file names or paths. The run folder holds those."""

import json
import shutil

import pytest
from safetensors import safe_open

import frcnn
from frcnn.config import Config, flatten
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.weights.file import read_info
from frcnn.weights.metadata import split_settings
from tests.helpers import scenes, settings, tiny_config, write, write_voc

FIELDS = {
    *("format_version", "config", "classes", "category_ids", "step", "total_steps", "parts", "threshold"),
    *("class_thresholds", "picked", "training_scale", "run_id"),
}


def assert_shareable(path, *secrets):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata.keys() == FIELDS
    assert "data" not in json.loads(metadata["config"])
    assert sum(map(len, metadata.values())) < 5000
    assert [secret for secret in secrets if secret.encode() in path.read_bytes()] == []


@pytest.fixture(scope="module")
def run(trained, tmp_path_factory):
    home = tmp_path_factory.mktemp("secret")
    write_voc(home / "data/ward7", home / "data/ward7", scenes(10, seed=4, prefix="patient"))
    write_voc(home / "data/ward8", home / "data/ward8", scenes(3, seed=5, prefix="patient1"))
    data = [f"data.root={home / 'data'}", "data.train=ward7", "data.val=ward8", "data.rename={red: pink}"]
    steps = ["train.steps=2", "train.batch_size=10", "eval.every=1", "eval.keep_best=true"]
    return train(tiny_config(*data, *steps, f"train.init_from={trained.path}"), home / "run")


def test_weights_and_checkpoints_say_nothing_of_the_data(run, trained):
    secrets = "secret", "ward7", "ward8", "patient", str(trained.path)
    for path in (run.weights, run.best_weights):
        assert_shareable(path, *secrets)
    for checkpoint in run.checkpoints.iterdir():
        assert not any(secret.encode() in checkpoint.read_bytes() for secret in secrets)


def test_the_run_folder_knows_the_data_and_weights_on_their_own_ask_for_it(run, tmp_path):
    metrics = frcnn.evaluate(run.path, out=tmp_path / "a")
    assert (metrics["split"], metrics["trained_on"], "red" in metrics["per_class"]) == ("ward8", 0, False)
    alone = shutil.copy(run.weights, tmp_path)
    with pytest.raises(UserError, match=r"Set data\.root=PATH"):
        frcnn.evaluate(alone)
    metrics = frcnn.evaluate(alone, f"data.root={run.path.parent / 'data/ward7'}")
    assert (metrics["images"], metrics["trained_on"], metrics["similar_to_training"]) == (10, None, None)


def test_weights_do_not_take_the_history_of_another_run_or_a_damaged_one(run, trained, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    assert read_info(folder / "model.safetensors").config.data.val == ("ward8",)
    assert (
        read_info(write(folder / "other.safetensors", trained.weights.read_bytes())).config.data.root is None
    )
    write(folder / "history.npz", run.history.read_bytes()[:500])
    assert read_info(folder / "model.safetensors").config.data.root is None


def test_every_key_that_shapes_the_network_is_shared_and_no_path_is(tmp_path):
    private = flatten(split_settings(Config())[1])
    assert [key for key in private if not key.startswith(("data.", "train."))] == ["model.pretrained_file"]
    write(tmp_path / "config.json", '{"architecture": "resnet18"}')
    shared, private = split_settings(settings(f"model.backbone=local-dir:{tmp_path}"))
    assert (shared["model"]["backbone"], private["model"]["backbone"]) == (
        "resnet18",
        f"local-dir:{tmp_path}",
    )
