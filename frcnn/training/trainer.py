"""One optimiser step, and the state that it changes."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from frcnn.config import Config
from frcnn.config.schedule import Schedule
from frcnn.models.detector import Detector
from frcnn.structures.batch import Batch
from frcnn.training.compiling import AUTOTUNED_STEPS, CommonShapes, autotuned
from frcnn.training.cuda_graphs import GraphedPass
from frcnn.training.distributed import ProcessGroup
from frcnn.training.memory import is_out_of_memory, release_memory, split_batch
from frcnn.training.optimizer import Ema, learning_rate, make_optimizer, step_unless
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)
TOTAL, SKIPPED, GRAD_NORM = "loss/total", "train/skipped", "train/grad_norm"


class Trainer:
    def __init__(
        self,
        model: Detector,
        config: Config,
        runtime: Runtime,
        total_steps: int,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model, self.config, self.runtime = model.to(runtime.device), config, runtime
        self.group, settings = group or ProcessGroup(), config.train
        self.schedule = Schedule.of(settings, total_steps)
        self.splits = 1  # each micro-batch is run in this many parts, once memory has run out
        self.steps_done, self.lr = 0, 0.0  # the learning rate is the last step's
        self.optimizer, self.lr_factors = make_optimizer(model, settings)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.ema = Ema(model, settings.ema) if settings.ema else None
        self.tags: list[str] = []
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.statistics = [
            buffer
            for module in model.modules()
            if isinstance(module, _BatchNorm) and module.training
            for buffer in module.buffers(recurse=False)
        ]
        self.parallel = _data_parallel(model) if self.group.size > 1 else None
        self.forward: Callable[..., Any] = self.parallel or model
        if settings.compile:
            self.forward = torch.compile(self.forward)
        on_one_gpu = runtime.device.type == "cuda" and self.parallel is None
        graphed = settings.cuda_graphs and on_one_gpu
        self.common: CommonShapes | None = None
        may_tune = runtime.device.type == "cuda" and settings.compile is not False and not graphed
        self.autotunes = may_tune and total_steps >= AUTOTUNED_STEPS
        self.canvases: set[torch.Size] = set()
        self.was_warming_up = False  # whether the last step compiled, or tried kernels
        if settings.compile is None and on_one_gpu and not graphed:
            self.compile_common_shapes()
        self.graphs = GraphedPass(self._backward, runtime.device) if graphed else None

    def compile_common_shapes(self) -> None:
        calls = self.config.train.accumulate
        self.forward = self.common = CommonShapes(
            self.model, lambda: calls * (self.total_steps - self.steps_done)
        )

    @property
    def total_steps(self) -> int:
        return self.schedule.length

    @property
    def exported(self) -> Detector:
        """The model that is scored and saved."""
        return self.ema.model if self.ema else self.model

    def step(self, micro_batches: Iterable[Batch]) -> dict[str, Tensor]:
        """Learn from this rank's `train.accumulate` micro-batches, unless anything is not finite.

        Returns the whole batch's losses and stage counts by TensorBoard tag, left on the device.
        """
        settings, batches = self.config.train, list(micro_batches)
        self.lr = learning_rate(settings, self.schedule.position(self.steps_done), self.schedule.first_length)
        for parameters, factor in zip(self.optimizer.param_groups, self.lr_factors, strict=True):
            parameters["lr"] = self.lr * factor
        statistics = [buffer.clone() for buffer in self.statistics]

        known = self._shapes_known()
        self.canvases.update(batch.images.shape for batch in batches if self.autotunes)
        while True:
            try:
                with autotuned(self.autotunes):
                    rows = self._gradients(batches)
                if self._shapes_known()[1] > known[1]:
                    self._check_compiled_gradients()
                break
            except Exception as error:  # a compiler raises many types
                if not self._can_try_again(error):
                    raise
            self.optimizer.zero_grad()  # out here, where the error no longer holds the failed pass
            release_memory(self.runtime.device)
            for buffer, before in zip(self.statistics, statistics, strict=True):
                buffer.copy_(before)
        self.was_warming_up = self._shapes_known() != known
        metrics = dict(zip(self.tags, self.group.mean(torch.stack(rows).mean(0)), strict=True))

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm or torch.inf)
        bad_loss = ~metrics[TOTAL].isfinite()
        skip = bad_loss | ~norm.isfinite()
        step_unless(self.optimizer, skip)
        self.scaler.update()
        for buffer, before in zip(self.statistics, statistics, strict=True):
            torch.where(skip, before, buffer, out=buffer)
        if self.ema:
            self.ema.update(self.steps_done)
        self.steps_done += 1
        # In fp16, a gradient that overflows is only the scaler finding its range, until that falls below 1.
        out_of_range = self.scaler.scale(torch.ones_like(norm)) <= 1
        return metrics | {GRAD_NORM: norm, SKIPPED: (bad_loss | (skip & out_of_range)).float()}

    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on. The schedule and every random draw follow from the step."""
        plans = [tuple(plan) for plan in self.schedule.plans]
        return {"steps_done": self.steps_done, "plans": plans, "splits": self.splits} | {
            name: part.state_dict() for name, part in self._stateful().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.schedule = Schedule(state.get("plans", self.schedule.plans))
        self.splits = (
            math.gcd(state.get("splits", 1), self._images_per_micro_batch) if self.parallel is None else 1
        )
        for name, part in self._stateful().items():
            if state[name]:  # the scaler has state only in fp16, which `precision: auto` may newly choose
                part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        return parts | ({"average": self.ema.model} if self.ema else {})

    def _seed(self) -> None:
        """For dropout. `torch.manual_seed` is slower, as it visits every kind of device."""
        seed = int(
            np.random.default_rng([self.config.seed, self.steps_done, self.group.rank]).integers(1 << 62)
        )
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.runtime.device.type == "mps":
            torch.mps.manual_seed(seed)

    @property
    def _images_per_micro_batch(self) -> int:
        return self.config.train.batch_size // self.group.size // self.config.train.accumulate

    def _gradients(self, batches: list[Batch]) -> list[Tensor]:
        """Returns the values of `tags` for each part of the batch."""
        self._seed()
        self.optimizer.zero_grad(set_to_none=self.graphs is None)  # a graph holds the gradients' addresses
        batches = [part for batch in batches for part in split_batch(batch, self.splits)]
        num_objects, rows = self._objects_per_micro_batch(batches), []
        for batch in batches:
            with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                rows.append((self.graphs or self._backward)(batch, num_objects))
        return rows

    def _shapes_known(self) -> tuple[int, int]:
        """How many cuDNN has tried its kernels on, and how many are compiled."""
        return len(self.canvases), len(self.common.chosen) if self.common else 0

    def _check_compiled_gradients(self) -> None:
        """Every later step would be skipped. In fp16, an overflow is routine."""
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        if self.common and self.common.enabled and not self.scaler.is_enabled() and not norm.isfinite():
            raise RuntimeError("its gradient is not finite")

    def _can_try_again(self, error: Exception) -> bool:
        if self.common and self.common.give_up(error):
            return True
        return isinstance(error, RuntimeError) and is_out_of_memory(error) and self._use_less_memory()

    def _use_less_memory(self) -> bool:
        """False if nothing is left to try. One rank cannot repeat a pass that the others are waiting in."""
        images = self._images_per_micro_batch
        if self.graphs and self.graphs.enabled:
            log.warning("Out of memory at step %d. Going on without CUDA graphs.", self.steps_done + 1)
        elif self.parallel or self.splits >= images:
            return False
        else:
            self.splits = next(parts for parts in range(self.splits + 1, images + 1) if images % parts == 0)
            log.warning(
                "Out of memory at step %d. Going on with the same batch in parts of %d.",
                self.steps_done + 1,
                images // self.splits,
            )
        self.graphs = None
        return True

    def _objects_per_micro_batch(self, batches: list[Batch]) -> Tensor:
        """The mean over all ranks, with the whole batch counted as at least one object."""
        counts = torch.stack([batch.gt.valid.sum() for batch in batches]).float()
        return self.group.mean(counts.mean()).clamp(min=1 / (len(batches) * self.group.size))

    def _backward(self, batch: Batch, num_objects: Tensor) -> Tensor:
        """Adds to the gradients, and returns the values of `tags`."""
        with self.runtime.autocast():
            terms, stats, _ = self.forward(batch, num_objects)
        losses = torch.stack(list(terms.values()))
        self.scaler.scale(losses.sum() / (self.config.train.accumulate * self.splits)).backward()
        counts = {f"{stage}/{name}": count for stage, named in stats.items() for name, count in named.items()}
        self.tags = [TOTAL, *(f"loss/{name}" for name in terms), *counts]
        losses = losses.detach()
        return torch.cat([losses.sum()[None], losses, torch.stack(list(counts.values())).float().mean(1)])


def _data_parallel(model: Detector) -> DistributedDataParallel:
    """Each rank keeps its own BatchNorm statistics. PyTorch has renamed the option for that."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, **options)
