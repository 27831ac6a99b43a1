"""Compiling the kernels of `torch.compile` for an NVIDIA GPU, on a machine that has none.

Inductor is told to write Triton for CPU tensors, and Triton then compiles each kernel to machine code for
the named GPU. No kernel is run. This uses private interfaces of PyTorch 2.14.
"""

import ast
import re
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._functorch.config
import torch._inductor.config
import triton
from torch._inductor.graph import GraphLowering
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

NAME = "kernel"  # every kernel gets this name, so that equal kernels have equal source


class Kernel(NamedTuple):
    """The source of a Triton kernel, and the type of each of its arguments."""

    source: str
    signature: tuple[tuple[str, str], ...]


class _AllWritten(BaseException):
    """Ends the call at the point where the first kernel would run."""


def inductor_kernels(function: Callable[..., Any], *arguments: Any) -> list[Kernel]:
    """Return the distinct kernels of the forward and backward passes of `function(*arguments)`.

    A graph break in `function` raises an error.
    """
    programs = []

    def stop(*_: Any) -> None:
        raise _AllWritten

    def keep_program(graph: GraphLowering) -> SimpleNamespace:
        programs.append(graph.codegen()[0].value)
        return SimpleNamespace(call=stop, key=None, __file__=None)

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        patch.object(GraphLowering, "compile_to_module", keep_program),
        patch("torch.utils._triton.triton_hash_with_backend", str),  # the real one asks the GPU's driver
    ):
        try:
            torch.compile(function, fullgraph=True, dynamic=False)(*arguments)
        except _AllWritten:
            return list(dict.fromkeys(kernel for program in programs for kernel in _kernels_in(program)))
        finally:
            torch.compiler.reset()
    raise RuntimeError("Inductor compiled nothing, so there are no kernels to check.")


def compile_error(kernel: Kernel, capability: int) -> str | None:
    """Compile `kernel` for a compute `capability` such as 75, and return Triton's error or None."""
    signature = dict(kernel.signature)
    blocks = {name: 8 for name, kind in signature.items() if kind == "constexpr"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.py")  # Triton reads a kernel's source from its file
        file.write_text(kernel.source, encoding="utf-8")
        function = runpy.run_path(str(file))[NAME]
        try:
            triton.compile(ASTSource(function, signature, blocks), GPUTarget("cuda", capability, 32))
        except Exception as error:  # each stage of the compiler raises its own type
            return str(error)
    return None


def _kernels_in(program: str) -> list[Kernel]:
    """Return the kernels in a program that Inductor wrote, which holds each as a string."""
    calls = (node for node in ast.walk(ast.parse(program)) if isinstance(node, ast.Call))
    definitions = (call.args for call in calls if ast.unparse(call.func) == "async_compile.triton")
    return [_plain_kernel(ast.literal_eval(name), ast.literal_eval(text)) for name, text in definitions]


def _plain_kernel(name: str, source: str) -> Kernel:
    """Return the kernel without the autotuning decorator and the choice of driver, which need a device."""
    module = ast.parse(re.sub(r"triton_helpers\.set_driver_to_\w+\(\)", "", source))
    function = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == name)
    function.name, autotuner = NAME, function.decorator_list.pop(0)
    signature = next(
        ast.literal_eval(value)
        for node in ast.walk(autotuner)
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if isinstance(key, ast.Constant) and key.value == "signature"
    )
    return Kernel(ast.unparse(module), tuple(signature.items()))
