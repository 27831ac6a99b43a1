"""Counting, on a CPU, the operators that a step would launch on a GPU and how often it would wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Python needs the shape or the value of these operators' results, so the host must wait for them.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "unique_consecutive", "_unique2", "nms"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = {"operators": 0, "host_waits": 0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (func.is_view or name in NO_KERNEL or func.namespace == "profiler"):
            self.counts["operators"] += 1
        by_mask = name in ("index", "index_put_") and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        is_fill = name == "index_put_" and args[2].numel() == 1  # which becomes a masked fill
        # On a GPU, frcnn's proposals go through its Triton NMS, which does not wait.
        self.counts["host_waits"] += (name in WAITING and func.namespace != "frcnn") or (
            by_mask and not is_fill
        )
        return func(*args, **kwargs or {})


def count(step: Callable[[], object]) -> dict[str, int]:
    """Run `step` and return its counts. Views, allocations, uploads and `tolist` are not counted."""
    with _Counter() as counter:
        step()
    return counter.counts
