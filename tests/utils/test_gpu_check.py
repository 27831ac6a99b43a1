"""Choosing a GPU and its precision, with the answers of nvidia-smi and PyTorch mocked."""

import subprocess
import sys

import pytest
import torch

from frcnn.utils.errors import UserError
from frcnn.utils.runtime import choose_runtime
from tests.helpers import settings

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    def set_up(listing, cuda="13.0", status=0, capability=None, kernels=CUDA_13, gpu="GPU"):
        def nvidia_smi(command, **options):
            if listing is None:
                raise FileNotFoundError(command[0])
            if "compute_cap" in command[1] and listing.count(",") == 1:
                return subprocess.CompletedProcess(command, 2, '"compute_cap" is not a valid field', "")
            return subprocess.CompletedProcess(command, status, listing + "\n", "")

        monkeypatch.setattr(subprocess, "run", nvidia_smi)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        answers = {"is_available": bool(capability), "device_count": 1, "set_device": None}
        answers |= {"get_arch_list": kernels, "get_device_capability": capability, "get_device_name": gpu}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("listing", "options", "message"),
    [
        ("Tesla V100, 580.65.06, 7.0", {"capability": (7, 0)}, "no kernels .* 7.0.*whl/cu126"),
        ("GTX 1080, 580.65.06, 6.1", {"capability": (6, 1)}, "no kernels .* 6.1.*whl/cu126"),
        ("RTX 5090, 580.1, 12.0", {"capability": (12, 0), "kernels": CUDA_12_6}, "no kernels.*whl/cu130"),
        ("NVIDIA A100, 550.54.15, 8.0", {}, "A100.*needs driver 580 .* is 550.*whl/cu126"),
        ("RTX 5090, 570.86, 12.0", {}, "needs driver 580.*whl/cu128"),
        ("Tesla T4, 470.82.01", {}, "Update the NVIDIA driver to 525.*whl/cu126"),
        ("RTX 4090, 581.15, 8.9", {"cuda": None}, "without CUDA.*whl/cu130"),
        ("RTX 4090, 581.15, 8.9\nTesla P40, 581.15, 6.1", {"cuda": None}, "P40.*whl/cu126"),
        ("Tesla K80, 470.82.01, 3.7", {}, "a GPU this old"),
        ("NVIDIA A100, 580.65.06, 8.0", {}, "finds none. Check the driver"),
        ("Failed to initialize NVML: Driver/library version mismatch", {"status": 18}, "reboot"),
    ],
)
def test_an_unusable_gpu_stops_with_its_fix_unless_the_cpu_is_asked_for(machine, listing, options, message):
    machine(listing, **options)
    for device in ("auto", "cuda"):
        with pytest.raises(UserError, match=f"(?s){message}.*device=cpu"):
            choose_runtime(settings(f"device={device}"))
    assert choose_runtime(settings("device=cpu")).device.type == "cpu"


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_a_hidden_gpu_is_left_alone(machine, monkeypatch, hidden):
    machine("NVIDIA A100, 550.54.15, 8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert choose_runtime(settings()).device.type == "cpu"


@pytest.mark.parametrize(("listing", "status"), [(None, 0), ("No devices were found", 6), ("", 0)])
def test_without_a_gpu_the_cpu_is_used(machine, listing, status):
    machine(listing, status=status)
    assert choose_runtime(settings()).device.type == "cpu"


@pytest.mark.parametrize(
    ("capability", "kernels"),
    [((8, 9), CUDA_13), ((13, 0), CUDA_13), ((6, 1), CUDA_12_6), ((9, 0), ["sm_90a"]), ((9, 4), ["gfx942"])],
)
def test_a_gpu_with_kernels_is_used(machine, capability, kernels):
    machine(None, capability=capability, kernels=kernels)
    assert choose_runtime(settings()).device == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("gpu", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1650 with Max-Q Design", (7, 5), "fp32"),
        ("GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("Quadro T2000", (7, 5), "fp32"),
        ("NVIDIA T400 4GB", (7, 5), "fp32"),
        ("NVIDIA T1200 Laptop GPU", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA T4G", (7, 5), "fp16"),
        ("Quadro RTX 4000", (7, 5), "fp16"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "fp32"),
        ("NVIDIA RTX A2000", (8, 6), "bf16"),
    ],
)
def test_each_card_gets_a_precision_that_works_on_it(machine, gpu, capability, precision, caplog):
    machine(None, capability=capability, kernels=CUDA_12_6, gpu=gpu)
    assert choose_runtime(settings()).precision == precision
    assert choose_runtime(settings("precision=fp16")).precision == "fp16"
    assert ("NaN losses" in caplog.text) == (capability == (7, 5) and precision == "fp32")


@pytest.mark.parametrize(
    ("python", "printed"),
    [
        (r"C:\env\Scripts\python.exe", r"C:\env\Scripts\python.exe"),
        (r"C:\Program Files\Python\python.exe", r'"C:\Program Files\Python\python.exe"'),
    ],
)
def test_the_install_command_is_quoted_for_windows(machine, monkeypatch, python, printed):
    machine("RTX 4090, 581.15, 8.9", cuda=None)
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(UserError) as raised, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        choose_runtime(settings())
    assert f"\n  {printed} -m pip install torch" in str(raised.value)
    assert ("PowerShell" in str(raised.value)) == (" " in python)
