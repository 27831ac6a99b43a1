"""What a training shows while it runs: the progress line, the log and TensorBoard."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from frcnn.evaluation.metrics import Metrics
from frcnn.progress import Progress
from frcnn.training.learner import average_readings

log = logging.getLogger(__name__)
VALIDATION_KEYS = ("ap", "ap50", "ap75", "voc07_map", "voc12_map")


class Monitor:
    def __init__(self, folder: Path, total_steps: int, batch_size: int, progress: Progress) -> None:
        self.writer = SummaryWriter(str(folder), flush_secs=10)
        self.total_steps, self.batch_size, self.progress = total_steps, batch_size, progress
        self.readings: list[dict[str, Tensor]] = []
        self.since = time.perf_counter()
        self.line = ""

    def record(self, step: int, reading: dict[str, Tensor], rate: float, read_now: bool) -> dict[str, float]:
        """Note a step. With `read_now`, fetch, show and return the means since the last read."""
        self.readings.append(reading)
        values = self._read(step, rate) if read_now else {}
        self.progress("Training", step, self.total_steps, self.line)
        return values

    def validation(
        self, step: int, metrics: Metrics, funnel: dict[str, int], pictures: Sequence[Image.Image]
    ) -> None:
        scores = {key: metrics[key] for key in VALIDATION_KEYS if metrics[key] is not None}
        for key, value in scores.items():
            self.writer.add_scalar(f"val/{key}", value, step)
        for number, (name, left) in enumerate(funnel.items() if metrics["objects"] else (), start=1):
            self.writer.add_scalar(f"funnel/{number:02}_{name}", left / metrics["objects"], step)
        for number, picture in enumerate(pictures, start=1):
            self.writer.add_image(f"predictions/{number}", np.asarray(picture), step, dataformats="HWC")
        log.info("Validation at step %d: %s", step, "  ".join(f"{k} {v:.3f}" for k, v in scores.items()))

    def restart_clock(self) -> None:
        """Call after a pause, so that it does not count against the throughput."""
        self.since = time.perf_counter()

    def close(self) -> None:
        self.writer.close()

    def _read(self, step: int, rate: float) -> dict[str, float]:
        means = average_readings(self.readings)
        values = dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))
        speed = len(self.readings) * self.batch_size / (time.perf_counter() - self.since)
        self.readings.clear()
        self.restart_clock()
        for tag, value in (values | {"train/lr": rate, "train/images_per_second": speed}).items():
            self.writer.add_scalar(tag, value, step)
        losses = {
            tag.removeprefix("loss/"): value for tag, value in values.items() if tag.startswith("loss/")
        }
        total = losses.pop("total")
        terms = " ".join(f"{name} {value:.3f}" for name, value in losses.items())
        self.line = f"{speed:.1f} img/s  loss {total:.3f} ({terms})"
        log.debug("step %d/%d  lr %.3g  %s", step, self.total_steps, rate, self.line)
        return values
