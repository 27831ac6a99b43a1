"""The numbers that a training reports."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from frcnn.evaluation.metrics import leading_prefix
from frcnn.training.trainer import GRAD_NORM, SKIPPED

LR, SPEED = "train/lr", "train/images_per_second"
OTHER_RULES = ("voc07_map", "voc12_map", "dota_map")


def fetch_metrics(tensors: Mapping[str, Tensor], lr: float) -> dict[str, float]:
    """Return one step's metrics as floats, with a single copy from the device."""
    return dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True)) | {LR: lr}


def mean_metrics(steps: Sequence[Mapping[str, float]], batch_size: int, since: float) -> dict[str, float]:
    """Return the mean of each metric over `steps`, with the speed and the number of skipped steps.

    Skipped steps are left out of the means. `since` is the `time.perf_counter` before the first step.
    """
    good = [step for step in steps if not step[SKIPPED]]
    means = {tag: statistics.fmean(step[tag] for step in good) for tag in good[0]} if good else {}
    if norms := [step[GRAD_NORM] for step in good if math.isfinite(step[GRAD_NORM])]:  # fp16 overflows
        means[GRAD_NORM] = statistics.fmean(norms)
    speed = len(steps) * batch_size / (time.perf_counter() - since)
    return means | {SKIPPED: float(len(steps) - len(good)), LR: steps[-1][LR], SPEED: speed}


def headline_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the main scores of a validation, without those that are undefined."""
    keys = [prefix + key for prefix in (leading_prefix(metrics), "") for key in ("ap", "ap50", "ap75")]
    return {key: metrics[key] for key in (*keys, *OTHER_RULES) if metrics.get(key) is not None}
