"""Running an ONNX graph in ONNX Runtime or OpenVINO, on the CPU and with as many threads as PyTorch uses."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from frcnn.utils.errors import UserError

Session = Callable[[np.ndarray], Sequence[np.ndarray]]  # takes the graph's input, and returns its outputs
RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}  # by package name


def usable_runtimes(wanted: str) -> list[str]:
    """Return the `wanted` runtime, or every installed one for "auto". Raise if there is none."""
    candidates = list(RUNTIMES) if wanted == "auto" else [wanted]
    if not (installed := list(filter(find_spec, candidates))):
        raise UserError(f"{RUNTIMES[candidates[0]]} is not installed. Run: pip install {candidates[0]}")
    return installed


def start_session(graph: bytes, runtime: str) -> Session:
    """Load a serialised graph into a runtime, and return a function that runs it."""
    return _openvino(graph) if runtime == "openvino" else _onnxruntime(graph)


def _onnxruntime(graph: bytes) -> Session:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # stops usage reports to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(None, {name: images})


@cache
def _openvino_core() -> Any:
    """Return the one OpenVINO core of this process.

    Each core installs its own signal stack. If two cores are freed in the wrong order, the next signal
    crashes the process.
    """
    with patch.dict(os.environ, CI="true"):  # stops the import from sending a usage report to Intel
        import openvino

    return openvino.Core()


def _openvino(graph: bytes) -> Session:
    core = _openvino_core()
    # Without this hint, OpenVINO computes in half precision on any CPU that supports it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(graph), "CPU", settings)
    return lambda images: compiled(images).to_tuple()
