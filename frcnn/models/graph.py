"""Finding how a model's layers are connected from the autograd graph, which works for any layer names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def graph_nodes(outputs: Sequence[Tensor]) -> set[Any]:
    """Return the autograd node of every operation that `outputs` depend on."""
    seen = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return seen


def parameters_behind(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the trainable parameters that `outputs` depend on."""
    return {node.variable for node in graph_nodes(outputs) if hasattr(node, "variable")}
