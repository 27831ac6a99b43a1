"""The programs that run an ONNX graph, each on the CPU and with as many threads as PyTorch has."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from frcnn.utils.errors import UserError

Session = Callable[[np.ndarray], Sequence[np.ndarray]]  # from the one input to the outputs
RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}  # by package


def usable_runtimes(wanted: str) -> list[str]:
    """The one that is `wanted` or, for `auto`, all that are installed."""
    candidates = list(RUNTIMES) if wanted == "auto" else [wanted]
    if not (installed := list(filter(find_spec, candidates))):
        raise UserError(f"{RUNTIMES[candidates[0]]} is not installed. Run: pip install {candidates[0]}")
    return installed


def start_session(graph: bytes, runtime: str) -> Session:
    return _openvino(graph) if runtime == "openvino" else _onnxruntime(graph)


def _onnxruntime(graph: bytes) -> Session:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it sends usage reports to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(None, {name: images})


@cache
def _openvino_core() -> Any:
    """Each core installs its own signal stack. Once two are freed out of turn, any signal is a segfault."""
    with patch.dict(os.environ, CI="true"):  # without which the import sends a usage report to Intel
        import openvino

    return openvino.Core()


def _openvino(graph: bytes) -> Session:
    core = _openvino_core()
    # Left to itself, OpenVINO computes in half precision wherever the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(graph), "CPU", settings)
    return lambda images: compiled(images).to_tuple()
