"""One optimiser step, and the state that it changes."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from frcnn.config import Config
from frcnn.models.detector import Detector
from frcnn.runtime import Runtime
from frcnn.tensors import Batch
from frcnn.training.distributed import ProcessGroup
from frcnn.training.optimizer import learning_rate, make_optimizer, step_unless, update_average

TOTAL, SKIPPED = "loss/total", "train/skipped"


class Trainer:
    def __init__(
        self,
        model: Detector,
        config: Config,
        runtime: Runtime,
        total_steps: int,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model, self.runtime, self.total_steps = model.to(runtime.device), runtime, total_steps
        self.config, self.group = config, group or ProcessGroup()
        self.optimizer = make_optimizer(model, config.train)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.average = copy.deepcopy(model) if config.train.ema else None
        self.steps_done = 0
        self.statistics = [
            buffer
            for module in model.modules()
            if isinstance(module, nn.BatchNorm2d) and module.training
            for buffer in module.buffers(recurse=False)
        ]
        if config.train.compile:
            for part in model.dense_parts():
                part.compile()
        self.parallel = None
        if self.group.size > 1:
            self.parallel = DistributedDataParallel(model, broadcast_buffers=False)

    @property
    def exported(self) -> Detector:
        """The model that is scored and saved."""
        return self.average or self.model

    @property
    def lr(self) -> float:
        """The learning rate of the last step."""
        return float(self.optimizer.param_groups[0]["lr"])

    def step(self, parts: Iterable[Batch]) -> dict[str, Tensor]:
        """Learn from this rank's `train.accumulate` parts of one batch, unless anything is not finite.

        Returns the whole batch's losses and stage counts by TensorBoard tag, left on the device.
        """
        config = self.config.train
        seeds = [self.config.seed, self.steps_done, self.group.rank]
        torch.manual_seed(np.random.default_rng(seeds).integers(1 << 62))  # for dropout
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = learning_rate(config, self.steps_done, self.total_steps)
        statistics = [buffer.clone() for buffer in self.statistics]

        self.optimizer.zero_grad()
        batches = list(parts)
        objects = self._objects_in_a_part(batches)
        readings = [self._backward(batch, objects, last=batch is batches[-1]) for batch in batches]
        reading = dict(zip(readings[0], self.group.mean(stack_metrics(readings).mean(0)), strict=True))

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), config.clip_norm or torch.inf)
        bad_loss = ~reading[TOTAL].isfinite()
        skip = bad_loss | ~norm.isfinite()
        step_unless(self.optimizer, skip)
        self.scaler.update()
        for buffer, before in zip(self.statistics, statistics, strict=True):
            buffer.copy_(torch.where(skip, before, buffer))
        if self.average is not None and config.ema:
            update_average(self.average, self.model, config.ema, self.steps_done)
        self.steps_done += 1
        # In fp16, a gradient that overflows is only the scaler finding its range, until that falls below 1.
        out_of_range = self.scaler.scale(torch.ones_like(norm)) <= 1
        return reading | {SKIPPED: (bad_loss | (skip & out_of_range)).float()}

    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on. The schedule and every random draw follow from the step."""
        return {"steps_done": self.steps_done} | {
            name: part.state_dict() for name, part in self._parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for name, part in self._parts().items():
            if state[name]:  # the scaler has state only in fp16, which `precision: auto` may newly choose
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        parts = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
            "average": self.average,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _objects_in_a_part(self, batches: list[Batch]) -> Tensor:
        """The mean over all ranks' parts, with the whole batch counted as at least one object."""
        counts = torch.stack([batch.gt.valid.sum() for batch in batches]).float()
        return self.group.mean(counts.mean()).clamp(min=1 / (len(batches) * self.group.size))

    def _backward(self, batch: Batch, objects: Tensor, last: bool) -> dict[str, Tensor]:
        with nullcontext() if last or self.parallel is None else self.parallel.no_sync():
            with self.runtime.autocast():
                terms, stats, _ = (self.parallel or self.model)(batch, objects)
            total = torch.stack(list(terms.values())).sum()
            self.scaler.scale(total / self.config.train.accumulate).backward()
        reading = {TOTAL: total.detach()} | {f"loss/{name}": loss.detach() for name, loss in terms.items()}
        counts = {f"{stage}/{name}": count for stage, named in stats.items() for name, count in named.items()}
        return reading | dict(zip(counts, torch.stack(list(counts.values())).float().mean(1), strict=True))


def stack_metrics(readings: list[dict[str, Tensor]]) -> Tensor:
    """`[readings, tags]`."""
    return torch.stack([torch.stack(list(reading.values())) for reading in readings])
