"""The device and the precision that a config comes to on this machine."""

import logging
import os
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


class Runtime(NamedTuple):
    device: torch.device
    precision: str

    def autocast(self) -> AbstractContextManager[object]:
        return (
            nullcontext()
            if self.precision == "fp32"
            else torch.autocast(self.device.type, DTYPES[self.precision])
        )

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Here fp32 is whole. For speed, cuDNN would round each convolution's inputs to 10 bits."""
        convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            with self.autocast():
                yield
        finally:
            convolutions.fp32_precision = before

    @property
    def resizes_on(self) -> torch.device | None:
        return self.device if self.device.type == "cuda" else None

    def in_fp32(self) -> "Runtime":
        """What trained weights are scored with, so that each machine and each export gives the same boxes."""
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
    device = _device(config.device)
    if config.precision == "auto":
        return Runtime(device, _native_precision(device))
    if config.precision == "fp16" and device.type != "cuda":
        raise UserError("precision: fp16 needs a GPU with CUDA. Use precision=auto, bf16 or fp32.")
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
            f"device: {name} would put every process on one GPU. Use CUDA_VISIBLE_DEVICES instead."
        )
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"There is no GPU cuda:{index}. The last GPU is cuda:{torch.cuda.device_count() - 1}."
        )
    require_kernels(index)
    torch.cuda.set_device(index)  # or pinning memory would open a context on GPU 0
    return torch.device("cuda", index)


def _apple_device(asked: bool) -> torch.device:
    if not torch.backends.mps.is_available():
        cause = "this PyTorch finds none"
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
        cause = "it serves one process only"
    elif fault := mps_fault():
        cause = f"it fails a check, which a newer PyTorch may pass: {fault}"
    else:
        return torch.device("mps")
    if asked:
        raise UserError(f"device: mps asks for Apple's GPU, but {cause}. Use device=auto or cpu.")
    log.info("Using the CPU and not Apple's GPU, as %s.", cause)
    return torch.device("cpu")


def _native_precision(device: torch.device) -> str:
    if device.type == "mps":
        return "fp32"
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    # Emulated bf16 is many times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
