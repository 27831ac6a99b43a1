"""One optimiser step, and the state that it changes."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime import Runtime
from frcnn.tensors import Batch
from frcnn.training.optimizer import learning_rate, make_optimizer, update_average


class Learner:
    def __init__(self, model: FasterRCNN, runtime: Runtime, total_steps: int) -> None:
        self.model, self.runtime, self.total_steps = model.to(runtime.device), runtime, total_steps
        self.config = model.config.train
        self.optimizer = make_optimizer(model, self.config)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.average = copy.deepcopy(model) if self.config.ema else None
        self.steps_done = 0

    @property
    def product(self) -> FasterRCNN:
        """The model that is scored and saved."""
        return self.average or self.model

    @property
    def rate(self) -> float:
        """The learning rate of the last step."""
        return float(self.optimizer.param_groups[0]["lr"])

    def step(self, parts: Iterable[Batch]) -> dict[str, Tensor]:
        """Learn from the `train.accumulate` parts of one batch.

        Returns the losses and the stages' counts by TensorBoard tag, left on the device.
        """
        config = self.config
        # Dropout draws from the global generator.
        torch.manual_seed(np.random.default_rng([self.model.config.seed, self.steps_done]).integers(1 << 62))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(config, self.steps_done, self.total_steps)

        self.optimizer.zero_grad()
        readings = [self._backward(batch) for batch in parts]
        if config.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average is not None and config.ema:
            update_average(self.average, self.model, config.ema, self.steps_done)
        self.steps_done += 1
        return average_readings(readings)

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        with self.runtime.autocast():
            terms, stats, _ = self.model(batch)
        total = torch.stack(list(terms.values())).sum()
        self.scaler.scale(total / self.config.accumulate).backward()
        losses = {f"loss/{name}": loss.detach() for name, loss in {"total": total, **terms}.items()}
        return losses | {
            f"{stage}/{name}": count.float().mean()
            for stage, counts in stats.items()
            for name, count in counts.items()
        }


def average_readings(readings: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    means = torch.stack([torch.stack(list(reading.values())) for reading in readings]).mean(0)
    return dict(zip(readings[0], means, strict=True))
