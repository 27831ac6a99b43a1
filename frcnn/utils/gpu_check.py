"""Detecting an NVIDIA GPU that the installed PyTorch cannot use, and telling the user what to install."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import torch

from frcnn.utils.errors import UserError
from frcnn.utils.shell import command_line

OLDEST_DRIVER = {"12": 525, "13": 580}  # the oldest NVIDIA driver for each major version of CUDA
USE_CPU = "To run on the CPU, add device=cpu."


class Gpu(NamedTuple):
    """An installed GPU, as nvidia-smi lists it."""

    name: str
    driver: int  # the major version, or 0 if it is not known
    capability: tuple[int, int] | None


def refuse_unusable_gpu() -> None:
    """Raise a `UserError` if the driver lists a GPU that is not hidden. Call this when PyTorch finds none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return
    gpu = _installed_gpu()
    if gpu is None:
        return
    cuda = torch.version.cuda
    if cuda is None:
        raise _unusable(gpu, "it was built without CUDA")
    if gpu.driver < (needed := OLDEST_DRIVER.get(cuda.partition(".")[0], 0)):
        raise _unusable(
            gpu, f"its CUDA {cuda} needs driver {needed} or newer, and the driver is {gpu.driver}"
        )
    check = "the driver" if visible is None else f"CUDA_VISIBLE_DEVICES={visible}, and the driver"
    raise UserError(f"nvidia-smi lists a GPU ({gpu.name}), but PyTorch finds none. Check {check}. {USE_CPU}")


def require_kernels(index: int) -> None:
    """Raise a `UserError` if PyTorch has no kernels for this GPU, which it would still call available."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", arch) for arch in torch.cuda.get_arch_list()]
    targets = [(arch[1], (int(arch[2]), int(arch[3]))) for arch in built if arch]  # none under ROCm
    capability = torch.cuda.get_device_capability(index)
    # Machine code runs within its major version. PTX ("compute") is compiled for any later GPU.
    if targets and not any(
        target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets
    ):
        listed = _installed_gpu()
        gpu = Gpu(torch.cuda.get_device_name(index), listed.driver if listed else 0, capability)
        raise _unusable(gpu, f"it has no kernels for compute capability {capability[0]}.{capability[1]}")


def _unusable(gpu: Gpu, cause: str) -> UserError:
    return UserError(
        f"PyTorch {torch.__version__} cannot use the {gpu.name}: {cause}. {_fix(gpu)}\n{USE_CPU}"
    )


def _fix(gpu: Gpu) -> str:
    """Return instructions to install a PyTorch that supports `gpu`.

    The builds for CUDA 12.6 run on Maxwell to Hopper. The builds for 12.8 and 13.0 run on Turing and later.
    """
    if gpu.capability is not None and gpu.capability < (5, 0):
        return "No PyTorch that frcnn runs on supports a GPU this old."
    if gpu.capability is None or gpu.capability < (7, 5):
        build = "cu126"
    elif gpu.driver >= OLDEST_DRIVER["13"]:
        build = "cu130"
    else:
        build = "cu128" if gpu.capability >= (10, 0) else "cu126"
    old_driver = 0 < gpu.driver < OLDEST_DRIVER["12"]
    first = (
        f"Update the NVIDIA driver to {OLDEST_DRIVER['12']} or newer, and install"
        if old_driver
        else "Install"
    )
    pip = command_line([sys.executable, "-m", "pip"])
    # PowerShell takes a quoted path for a string unless `&` precedes it, and cmd.exe refuses the `&`.
    powershell = '\nIn PowerShell, type "& " before each command.' if pip.startswith('"') else ""
    return (
        f"{first} a build that supports this GPU:\n  {pip} uninstall -y torch torchvision\n"
        f"  {pip} install torch torchvision --index-url https://download.pytorch.org/whl/{build}{powershell}"
    )


def _installed_gpu() -> Gpu | None:
    """Return the oldest GPU that nvidia-smi lists, or None if it lists none."""
    rows = _query("name,driver_version,compute_cap") or _query("name,driver_version")  # old drivers
    found = (re.fullmatch(r"([^,]+), (\d+)\.[\d.]+(?:, (\d+)\.(\d+)|, .*)?", row) for row in rows)
    gpus = [Gpu(row[1], int(row[2]), (int(row[3]), int(row[4])) if row[3] else None) for row in found if row]
    return min(gpus, key=lambda gpu: gpu.capability or (0, 0), default=None)


def _query(fields: str) -> list[str]:
    """Return nvidia-smi's line of `fields` for each GPU, or no lines if nvidia-smi fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return []
    if "version mismatch" in answer.stdout + answer.stderr:
        raise UserError(f"The NVIDIA driver was updated, so the GPU works only after a reboot. {USE_CPU}")
    return answer.stdout.splitlines() if answer.returncode == 0 else []
