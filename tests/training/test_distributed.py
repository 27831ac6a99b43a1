"""Two gloo ranks on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.data.dataset import load_for_training
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.training.checkpoints import load_newest_checkpoint
from frcnn.training.loop import train
from frcnn.weights.run_folder import RunFolder
from tests.helpers import ROOT, TINY, scenes, write_devkit

CUSTOM = ROOT / "configs/custom.yaml"
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*words, script=ROOT / "tools/train.py"):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", script, *words]
    return subprocess.run(
        command, env=os.environ | LOOPBACK, check=True, timeout=300, stdout=subprocess.PIPE, text=True
    )


def start_ranks(*words):
    """Without torchrun, which would end the survivor itself, as it cannot for a rank on another host."""
    shared = LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, ROOT / "tools/train.py", *words]
    return [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]


@pytest.mark.parametrize("matching", ["iou", "free_anchor"])
def test_two_ranks_give_one_processs_gradients_when_one_has_only_background(matching, tmp_path):
    background = {f"empty{number}": ((64, 96), []) for number in range(3)}
    write_devkit(tmp_path / "data", train=scenes(1) | background, val=scenes(1, seed=1, prefix="v"))
    overrides = [*TINY, f"data.root={tmp_path / 'data'}", "model.backbone=test_convnext", "anchors=fpn"]
    overrides += ["train.batch_size=4", "train.steps=1", "train.weight_decay=0", "train.clip_norm=null"]
    overrides += [f"anchor_target.matching={matching}", "train.optimizer=sgd", "augment.mosaic=0"]
    config = load_config(CUSTOM, overrides)
    spec = next(training_batches(load_for_training(config).splits["train"].records, config, range(1)))
    assert sorted(
        sum(len(v.record.objects.boxes) for v in spec.part(rank, 2).samples) for rank in (0, 1)
    ) == [
        0,
        2,
    ]

    train(config, tmp_path / "one")
    torchrun(CUSTOM, *overrides, "train.accumulate=2", "--out", tmp_path / "two")

    # After one step, SGD's momentum is the gradient.
    one, two = (
        load_newest_checkpoint(tmp_path / name / "checkpoints")["optimizer"]["state"]
        for name in ("one", "two")
    )
    assert max(state["momentum_buffer"].abs().max() for state in one.values()) > 0.01
    assert two.keys() == one.keys()
    for key, state in one.items():
        # Rounding in a sum grows with its terms, and a blank image gives some layers large ones.
        scale = max(1.0, float(state["momentum_buffer"].abs().max()))
        torch.testing.assert_close(two[key], state, atol=1e-5 * scale, rtol=0)


def test_five_validation_images_on_two_ranks_give_one_processs_metrics(trained, tmp_path):
    overrides = [f"train.init_from={trained.path}", "train.steps=2", "train.lr=1e-6"]
    shown = torchrun(trained.config, *overrides, "--out", tmp_path / "run").stdout
    assert main(["eval", str(tmp_path / "run"), "--json", str(tmp_path / "one.json")]) == 0

    two, one = (json.loads((tmp_path / name).read_text()) for name in ("run/metrics.json", "one.json"))
    assert two == one
    assert (two["images"], two["ap50"] > 0.5) == (5, True)
    assert len(re.findall("Scores on", shown)) == len(list((tmp_path / "run").glob("events.*"))) == 1


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_other_ends_and_the_job_resumes_exactly(victim, devkit, tmp_path):
    def words(name):
        overrides = [f"data.root={devkit / 'VOC2007'}", "train.steps=60", "eval.every=0", "anchors=fpn"]
        return [CUSTOM, *TINY, *overrides, "--out", tmp_path / name, "--resume"]

    run, ranks = RunFolder(tmp_path / "killed"), start_ranks(*words("killed"))
    while not run.weights.exists():
        assert [rank.poll() for rank in ranks] == [None, None]
        time.sleep(0.01)
    ranks[victim].send_signal(signal.SIGKILL)
    said = [rank.communicate(timeout=120)[1] for rank in ranks][1 - victim]
    assert "Lost contact with another rank" in said
    assert not run.metrics.exists()

    if victim:  # once is enough for the slow half
        torchrun(*words("killed"))
        torchrun(*words("whole"))
        whole = RunFolder(tmp_path / "whole")
        torch.testing.assert_close(load_file(run.weights), load_file(whole.weights), atol=0, rtol=0)
