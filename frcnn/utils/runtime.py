"""Choosing the device and the precision for a config on this machine."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from frcnn.utils.errors import UserError
from frcnn.utils.gpu_check import refuse_unusable_gpu, require_kernels
from frcnn.utils.mps_check import mps_fault

log = logging.getLogger(__name__)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NAMES = {"cpu": "the CPU", "mps": "Apple's GPU"}
# Turing cards without tensor cores are known to give NaN losses in fp16: the GTX 16 series, the Quadro T400
# to T2000, and the MX450 and MX550, which have the same chip. The Tesla T4 is not affected.
_FAULTY_FP16 = re.compile(r"GTX 16\d\d|\bT\d{3,4}\b|\bMX ?[45]50", re.IGNORECASE)


class Runtime(NamedTuple):
    """A device, and the precision to compute in: "fp32", "bf16" or "fp16"."""

    device: torch.device
    precision: str

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context in which the network computes in this precision."""
        return (
            nullcontext()
            if self.precision == "fp32"
            else torch.autocast(self.device.type, DTYPES[self.precision])
        )

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Like `autocast`, but also turn off TF32, in which cuDNN rounds fp32 inputs to 10 bits."""
        convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            with self.autocast():
                yield
        finally:
            convolutions.fp32_precision = before

    @property
    def resizes_on(self) -> torch.device | None:
        """The device that resizes images for inference, or None if the CPU resizes them."""
        return self.device if self.device.type == "cuda" else None

    def in_fp32(self) -> "Runtime":
        """Return the same device in fp32. Scoring uses it, so that all machines and exports agree."""
        return self._replace(precision="fp32")

    def __str__(self) -> str:
        name = (
            torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else NAMES[self.device.type]
        )
        return f"{name} in {self.precision}"


class DeviceSettings(Protocol):
    """The two settings of a config that choose the runtime."""

    @property
    def device(self) -> str: ...

    @property
    def precision(self) -> str: ...


def choose_runtime(config: DeviceSettings) -> Runtime:
    """Return the device and precision that `config` asks for, with `auto` resolved for this machine.

    Raises:
        UserError: The device or the precision cannot be used. The message gives the fix.
    """
    device = _device(config.device)
    if config.precision == "auto":
        return Runtime(device, native_precision(device))
    if config.precision == "fp16" and device.type != "cuda":
        raise UserError("precision: fp16 needs a GPU with CUDA. Use precision=auto, bf16 or fp32.")
    if config.precision == "fp16" and _has_faulty_fp16(device):
        name = torch.cuda.get_device_name(device)
        log.warning("The %s is known to give NaN losses in fp16. Use precision=fp32.", name)
    return Runtime(device, config.precision)


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps" or (name == "auto" and torch.backends.mps.is_available()):
        return _apple_device(asked=name == "mps")
    if not torch.cuda.is_available():
        refuse_unusable_gpu()
        if name == "auto":
            return torch.device("cpu")
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise UserError(f"device: {name} was asked for, but this PyTorch {cause}. Use device=auto or cpu.")
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise UserError(
            f"device: {name} would put every process on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"There is no GPU cuda:{index}. The last GPU is cuda:{torch.cuda.device_count() - 1}."
        )
    require_kernels(index)
    torch.cuda.set_device(index)  # otherwise, pinning memory would open a context on GPU 0
    return torch.device("cuda", index)


def _apple_device(asked: bool) -> torch.device:
    """Return Apple's GPU if it works. If not, raise when the user `asked` for it, or else return the CPU."""
    if not torch.backends.mps.is_available():
        cause = "this PyTorch does not find it"
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
        cause = "it cannot be used by several processes"
    elif fault := mps_fault():
        cause = f"it fails a check, which a newer PyTorch may pass: {fault}"
    else:
        return torch.device("mps")
    if asked:
        raise UserError(f"device: mps asks for Apple's GPU, but {cause}. Use device=auto or cpu.")
    log.info("Using the CPU and not Apple's GPU, because %s.", cause)
    return torch.device("cpu")


def native_precision(device: torch.device) -> str:
    """Return the fastest precision that the hardware of `device` supports and that is safe to train in."""
    if device.type == "mps":
        return "fp32"
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability >= (8, 0):
            return "bf16"
        return "fp16" if capability >= (7, 0) and not _has_faulty_fp16(device) else "fp32"
    # Emulated bf16 is many times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _has_faulty_fp16(device: torch.device) -> bool:
    is_turing = torch.cuda.get_device_capability(device) == (7, 5)
    return is_turing and bool(_FAULTY_FP16.search(torch.cuda.get_device_name(device)))
