"""The processes that `torchrun` starts for one training. A single process is a group of one."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from frcnn.training.network import choose_gloo_interface
from frcnn.utils.errors import UserError

T = TypeVar("T")
STEP_TIMEOUT = timedelta(minutes=10)  # for a process that stops answering; a dead one is noticed at once
SLOW_TIMEOUT = timedelta(hours=6)  # while rank 0 downloads, scores or writes


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among the processes of a training. Each process is called a rank."""

    rank: int = 0
    size: int = 1
    # These two gloo groups exchange CPU tensors, so using them never waits for a GPU.
    step_group: Any = None  # with STEP_TIMEOUT
    slow_group: Any = None  # with SLOW_TIMEOUT

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only. Every rank returns its result, or raises its `UserError`."""
        if self.size == 1:
            return work()
        outcome = [_attempt(work) if self.is_rank_zero else None]
        dist.broadcast_object_list(outcome, src=0, group=self.slow_group)
        return _unwrap(outcome[0])

    def from_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all the results by rank, or raise the first `UserError`."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, _attempt(work), group=self.slow_group)
        return [_unwrap(outcome) for outcome in outcomes]

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result. One rank's `UserError` stops all."""
        outcome = _attempt(work)
        self.from_each(lambda: outcome if isinstance(outcome, UserError) else None)
        return _unwrap(outcome)

    def highest(self, values: Sequence[int]) -> list[int]:
        """Return the maximum of each value over all ranks."""
        merged = torch.tensor(values, dtype=torch.long)
        if self.size > 1:
            dist.all_reduce(merged, dist.ReduceOp.MAX, group=self.step_group)
        return merged.tolist()

    def mean(self, tensor: Tensor) -> Tensor:
        """Return the mean of `tensor` over all ranks. The argument may be overwritten."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor / self.size

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the BatchNorm statistics of rank 0, which are the ones that are saved."""
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Connect to the other processes that `torchrun` started, if there are any, for the `with` block."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup()
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT))
    choose_gloo_interface(dist.PrefixStore("addresses", store), rank, size)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    dist.init_process_group(
        backend, timeout=STEP_TIMEOUT, world_size=size, rank=rank, store=dist.PrefixStore("group", store)
    )
    groups = [dist.new_group(backend="gloo", timeout=limit) for limit in (STEP_TIMEOUT, SLOW_TIMEOUT)]
    yield ProcessGroup(rank, size, *groups)
    dist.destroy_process_group()  # skipped after an error, because it would wait for ranks that may be gone


def data_parallel(model: nn.Module) -> DistributedDataParallel:
    """Return `model` wrapped so that the ranks average their gradients, but not BatchNorm statistics."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # newer PyTorch
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, **options)


def _attempt(work: Callable[[], T]) -> T | UserError:
    try:
        return work()
    except UserError as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
