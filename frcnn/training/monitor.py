"""What a training shows while it runs: the progress line, the log and TensorBoard."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from frcnn.evaluation.metrics import Metrics
from frcnn.progress import Progress
from frcnn.training.events import EventFile
from frcnn.training.trainer import SKIPPED, Trainer, stack_metrics

log = logging.getLogger(__name__)
VALIDATION_KEYS = ("ap", "ap50", "ap75", "voc07_map", "voc12_map")


class Monitor:
    def __init__(self, folder: Path | None, trainer: Trainer, progress: Progress) -> None:
        """Only the rank that is given the `folder` writes events."""
        self.events = folder and EventFile(folder, trainer.steps_done + 1)
        self.trainer, self.progress = trainer, progress
        self.readings: list[dict[str, Tensor]] = []
        self.since = time.perf_counter()
        self.line = ""

    def record(self, reading: dict[str, Tensor], read_now: bool) -> list[int]:
        """Note a step. Now and then, fetch and show the means since the last time.

        Returns the steps that are thereby found to have been skipped.
        """
        step = self.trainer.steps_done
        self.readings.append(reading)
        due = read_now or not self.line or step % self.trainer.config.train.log_every == 0
        skipped = self._read(step) if due else []
        self.progress("Training", step, self.trainer.total_steps, self.line)
        return skipped

    def validation(self, metrics: Metrics, funnel: dict[str, int], pictures: Sequence[Image.Image]) -> None:
        step, objects = self.trainer.steps_done, metrics["objects"]
        scores = {key: metrics[key] for key in VALIDATION_KEYS if metrics[key] is not None}
        left = {
            f"funnel/{i:02}_{name}": count / objects
            for i, (name, count) in enumerate(funnel.items(), 1)
            if objects
        }
        if self.events:
            self.events.add(step, {f"val/{key}": value for key, value in scores.items()} | left, pictures)
        log.info("Validation at step %d: %s", step, "  ".join(f"{k} {v:.3f}" for k, v in scores.items()))

    def restart_clock(self) -> None:
        """Call after a pause, so that it does not count against the throughput."""
        self.since = time.perf_counter()

    def close(self) -> None:
        if self.events:
            self.events.close()

    def _read(self, step: int) -> list[int]:
        tags, rows = list(self.readings[0]), stack_metrics(self.readings).cpu().numpy()
        speed = len(rows) * self.trainer.config.train.batch_size / (time.perf_counter() - self.since)
        self.readings.clear()
        self.restart_clock()

        bad = rows[:, tags.index(SKIPPED)] > 0
        values = {} if bad.all() else dict(zip(tags, rows[~bad].mean(axis=0).tolist(), strict=True))
        values |= {SKIPPED: int(bad.sum()), "train/lr": self.trainer.lr, "train/images_per_second": speed}
        if self.events:
            self.events.add(step, values)
        losses = [
            f"{tag.removeprefix('loss/')} {value:.3f}"
            for tag, value in values.items()
            if tag.startswith("loss/")
        ]
        self.line = f"{speed:.1f} img/s  loss: {'  '.join(losses) or 'not finite'}"
        log.debug("step %d/%d  lr %.3g  %s", step, self.trainer.total_steps, self.trainer.lr, self.line)
        return (np.flatnonzero(bad) + step - len(rows) + 1).tolist()
