"""One optimiser step, and the state that it changes."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from frcnn.config import Config
from frcnn.config.schedule import Schedule
from frcnn.data.records import Record
from frcnn.models.detector import Detector
from frcnn.structures.batch import Batch
from frcnn.training.compiling import CompiledDetector, cudnn_tuning, shape_limit
from frcnn.training.distributed import ProcessGroup, data_parallel
from frcnn.training.optimizer import Ema, learning_rate, make_optimizer, step_unless
from frcnn.training.shapes import BatchShape, padded_shape, plan_shapes
from frcnn.utils.memory import is_out_of_memory, release_memory
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)
TOTAL, SKIPPED, GRAD_NORM, COMPILED = "loss/total", "train/skipped", "train/grad_norm", "train/compiled"


class Trainer:
    """A detector with its optimiser, loss scaler and moving average, which takes one step at a time.

    Args:
        model: The detector. It is moved to the runtime's device.
        config: The run's config.
        runtime: The device and the precision.
        total_steps: The length of the learning-rate schedule.
        group: The processes of a distributed training. The default is this process alone.
        records: The training images. On a GPU, the fixed batch shapes are chosen for them.

    Example:
        >>> trainer = Trainer(model, config, choose_runtime(config), total_steps=1000)
        >>> loss = trainer.step([batch])["loss/total"]
    """

    def __init__(
        self,
        model: Detector,
        config: Config,
        runtime: Runtime,
        total_steps: int,
        group: ProcessGroup | None = None,
        records: Sequence[Record] = (),
    ) -> None:
        self.model, self.config, self.runtime = model.to(runtime.device), config, runtime
        self.group, settings = group or ProcessGroup(), config.train
        self.schedule = Schedule.of(settings, total_steps)
        self.steps_done = 0
        self.lr = 0.0  # the learning rate of the last step
        self.began_backward = False  # whether the current step has reached a backward pass
        self.was_warming_up = False  # whether the last step was slowed by compiling, tuning or a retry
        self.splits = 1  # after memory has run out, each micro-batch is run in this many parts
        self.warns_of_splits = True
        self.optimizer, self.lr_factors = make_optimizer(model, settings)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.ema = Ema(model, settings.ema) if settings.ema else None
        self.tags: list[str] = []  # the TensorBoard tags of the values that `_backward` returns
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.norm_statistics = [
            buffer
            for module in model.modules()
            if isinstance(module, _BatchNorm) and module.training
            for buffer in module.buffers(recurse=False)
        ]

        limit = shape_limit(settings, runtime.device, self.schedule.first_length)
        self.shapes = plan_shapes(records, config, self.schedule, limit) if records and limit else []
        self.tuned_shapes: set[BatchShape] = set()
        self.compiled = CompiledDetector(model, settings, runtime.device, self.shapes, self.group.size)
        self.parallel = data_parallel(self.compiled) if self.group.size > 1 else None
        if self.compiled.uses_graphs:
            # Otherwise `grad` would point into a CUDA graph's memory, which the next micro-batch overwrites.
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)

    @property
    def total_steps(self) -> int:
        """The length of the run, as it is planned now."""
        return self.schedule.length

    @property
    def saved_model(self) -> Detector:
        """The model that is scored and saved: the moving average if there is one."""
        return self.ema.model if self.ema else self.model

    def step(self, micro_batches: Iterable[Batch]) -> dict[str, Tensor]:
        """Take one optimiser step. The step is skipped if its loss or gradient is not finite.

        Args:
            micro_batches: This process's `train.accumulate` micro-batches, on the device.

        Returns:
            The losses and the stages' counts for the whole batch, by TensorBoard tag, still on the device.
        """
        settings = self.config.train
        batches = [self._padded(batch) for batch in micro_batches]
        self.lr = learning_rate(settings, self.schedule.position(self.steps_done), self.schedule.first_length)
        for parameters, factor in zip(self.optimizer.param_groups, self.lr_factors, strict=True):
            parameters["lr"] = self.lr * factor
        statistics = [buffer.clone() for buffer in self.norm_statistics]

        new_shapes = {BatchShape.of(batch) for batch in batches} & (set(self.shapes) - self.tuned_shapes)
        self.tuned_shapes |= new_shapes
        self.was_warming_up = bool(new_shapes)
        values = self._gradients_with_retries(batches, statistics)
        metrics = dict(zip(self.tags, self.group.mean(values), strict=True))

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm or torch.inf)
        bad_loss = ~metrics[TOTAL].isfinite()
        skip = bad_loss | ~norm.isfinite()
        step_unless(self.optimizer, skip)
        self.scaler.update()
        for buffer, before in zip(self.norm_statistics, statistics, strict=True):
            torch.where(skip, before, buffer, out=buffer)
        if self.ema:
            self.ema.update(self.steps_done)
        self.steps_done += 1

        # In fp16, gradients overflow routinely while the scaler searches for its scale. Such a step is
        # reported as skipped only once the scale has fallen to 1.
        out_of_range = self.scaler.scale(torch.ones_like(norm)) <= 1
        metrics |= {GRAD_NORM: norm, SKIPPED: (bad_loss | (skip & out_of_range)).float()}
        if self.compiled.is_wanted:
            share = sum(map(self.compiled.compiles, batches)) / len(batches)
            metrics[COMPILED] = torch.full_like(norm, share)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state that is needed to resume. Random numbers need none, as the step seeds them."""
        plans = [tuple(plan) for plan in self.schedule.plans]
        return {"steps_done": self.steps_done, "plans": plans, "splits": self.splits} | {
            name: part.state_dict() for name, part in self._stateful().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state that `state_dict` returned."""
        self.steps_done = state["steps_done"]
        self.schedule = Schedule(state.get("plans", self.schedule.plans))
        self.splits = 1 if self.parallel else math.gcd(state.get("splits", 1), self._images_per_micro_batch)
        for name, part in self._stateful().items():
            if state[name]:  # the scaler's state is empty unless the run was in fp16
                part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        return parts | ({"average": self.ema.model} if self.ema else {})

    @property
    def _images_per_micro_batch(self) -> int:
        return self.config.train.batch_size // self.group.size // self.config.train.accumulate

    def _padded(self, batch: Batch) -> Batch:
        """Return `batch` padded to one of the run's fixed shapes, or unchanged if none suits it."""
        return padded_shape(BatchShape.of(batch), self.shapes).pad(batch) if self.shapes else batch

    def _gradients_with_retries(self, batches: list[Batch], statistics: list[Tensor]) -> Tensor:
        """Run `_gradients`, and repeat it if memory ran out or compiled code failed.

        `statistics` are the values of `norm_statistics` before the step, which each repeat starts from.
        """
        num_objects = self._objects_per_micro_batch(batches)
        while True:
            try:
                return self._gradients(batches, num_objects)
            except Exception as error:  # a compiler raises many types
                if not self._prepare_retry(error, batches):
                    raise
            self.was_warming_up = True
            # Outside the `except` block, the error no longer keeps the failed pass in memory.
            self.optimizer.zero_grad()
            release_memory(self.runtime.device)
            for buffer, before in zip(self.norm_statistics, statistics, strict=True):
                buffer.copy_(before)

    def _gradients(self, batches: list[Batch], num_objects: Tensor) -> Tensor:
        """Compute the gradients of the step, and return the mean value for each of `tags`."""
        self.began_backward = False
        self._seed_dropout()
        self.optimizer.zero_grad(set_to_none=not self.compiled.uses_graphs)
        parts = [part for batch in batches for part in split_batch(batch, self.splits)]
        num_objects = num_objects / self.splits if self.splits > 1 else num_objects
        compiled_before, rows = len(self.compiled.seen), []
        for part in parts:
            sync = self.parallel.no_sync() if self.parallel and part is not parts[-1] else nullcontext()
            with sync, cudnn_tuning(BatchShape.of(part) in self.shapes):
                rows.append(self._backward(part, num_objects))
        values = torch.stack(rows).mean(0)
        if len(self.compiled.seen) > compiled_before:
            self.was_warming_up = True
            self._check_compiled_gradients(values[0])
        return values

    def _backward(self, batch: Batch, num_objects: Tensor) -> Tensor:
        """Add the gradients of one micro-batch, and return its value for each of `tags`."""
        with self.runtime.autocast():
            result = (self.parallel or self.compiled)(batch, num_objects)
        losses = torch.stack(list(result.terms.values()))
        self.began_backward = True
        self.scaler.scale(losses.sum() / (self.config.train.accumulate * self.splits)).backward()
        counts = {
            f"{stage}/{name}": count for stage, named in result.stats.items() for name, count in named.items()
        }
        self.tags = [TOTAL, *(f"loss/{name}" for name in result.terms), *counts]
        losses = losses.detach()
        return torch.cat([losses.sum()[None], losses, torch.stack(list(counts.values())).float().mean(1)])

    def _check_compiled_gradients(self, loss: Tensor) -> None:
        """Raise if newly compiled code gave a finite loss but a gradient that is not finite.

        The check is left out in fp16, where overflows are routine. It is also left out with several
        processes, because one process cannot repeat a step whose gradients have been exchanged.
        """
        if self.scaler.is_enabled() or self.parallel or not loss.isfinite():
            return
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        if not nn.utils.get_total_norm(gradients).isfinite():
            raise RuntimeError("The compiled gradient is not finite.")

    def _prepare_retry(self, error: Exception, batches: list[Batch]) -> bool:
        """Remove the likely cause of `error`. Return False if there is nothing left to try."""
        # Once the backward pass has begun, the other processes may be exchanging gradients.
        if self.parallel and (self.began_backward or is_out_of_memory(error)):
            return False
        # If CUDA graphs hold memory, giving them up is tried before smaller micro-batches.
        if is_out_of_memory(error) and not self.compiled.uses_graphs and self._split_further():
            return True
        if any(map(self.compiled.compiles, batches)) or self.compiled.uses_graphs:
            self.compiled.give_up(error)
            return True
        return False

    def _split_further(self) -> bool:
        """Run the micro-batches in smaller parts from now on. Return False if each part is one image."""
        images = self._images_per_micro_batch
        if self.splits >= images:
            return False
        self.splits = next(parts for parts in range(self.splits + 1, images + 1) if images % parts == 0)
        log.log(
            logging.WARNING if self.warns_of_splits else logging.DEBUG,
            "Memory ran out at step %d. Training continues with the same batch size, in micro-batches of %d.",
            self.steps_done + 1,
            images // self.splits,
        )
        return True

    def _objects_per_micro_batch(self, batches: list[Batch]) -> Tensor:
        """Return the mean number of objects in a micro-batch, over all processes.

        A batch with no objects counts as having one, so that the losses can be divided by the result.
        """
        counts = torch.stack([batch.gt.valid.sum() for batch in batches]).float()
        return self.group.mean(counts.mean()).clamp(min=1 / (len(batches) * self.group.size))

    def _seed_dropout(self) -> None:
        """Seed PyTorch from the step. `torch.manual_seed` is slower, as it visits every kind of device."""
        rng = np.random.default_rng([self.config.seed, self.steps_done, self.group.rank])
        seed = int(rng.integers(1 << 62))
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.runtime.device.type == "mps":
            torch.mps.manual_seed(seed)


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Return `batch` divided into `parts` micro-batches of equal size."""
    if parts == 1:
        return [batch]
    size = len(batch.images) // parts
    return [batch.map(itemgetter(slice(first, first + size))) for first in range(0, len(batch.images), size)]
