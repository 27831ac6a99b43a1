"""Remembering timings in the user's cache folder, so that the next run on the same data starts sooner."""

import hashlib
import json
import logging
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import timm
import torch

from frcnn.autoconfig.planning import Timing
from frcnn.config import Config, flatten
from frcnn.data.discovery.cache import cache_folder
from frcnn.data.records import Dataset
from frcnn.utils.atomic import write_atomically
from frcnn.utils.memory import available_gpu_memory
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)
MAX_AGE = 24 * 3600  # seconds. A timing that was taken on a busy machine must not mislead for long.
# Settings whose keys begin with one of these do not change the time or the memory of a step.
IRRELEVANT = (
    *("seed", "auto", "train.minutes", "train.steps", "train.epochs", "train.replans", "train.patience"),
    *("train.lr", "train.backbone_lr", "train.warmup_steps", "train.checkpoint_", "train.log_every"),
    *("eval.every", "eval.keep_best", "eval.time_share"),
)


def cached_timing(
    config: Config, dataset: Dataset, runtime: Runtime, processes: int, measure: Callable[[], Timing]
) -> Timing:
    """Return a recent timing of this config, data and machine. If there is none, call `measure` and keep it.

    A cache that cannot be read or written is ignored.
    """
    conditions = _relevant_settings(config), _workload(dataset), _machine(runtime), processes, _software()
    file = cache_folder() / "timings" / f"{hashlib.sha256(ascii(conditions).encode()).hexdigest()[:32]}.json"
    if timing := _read(file):
        log.debug("Using the timing in %s. Delete that file to time the machine again.", file)
        return timing
    timing = measure()
    if timing.memory:  # A failed timing has a `memory` of 0. Its speeds are guesses, so it is not kept.
        _write(file, timing)
    return timing


def _read(file: Path) -> Timing | None:
    try:
        step, scoring, memory, accumulate = json.loads(file.read_bytes())
        if _is_recent(file) and min(step, scoring, memory, accumulate) > 0:
            return Timing(float(step), float(scoring), int(memory), int(accumulate))
    except (OSError, ValueError, TypeError):
        pass
    return None


def _write(file: Path, timing: Timing) -> None:
    """Store the timing, and delete the timings that have expired."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(timing))
        for other in file.parent.glob("*.json"):
            if not _is_recent(other):
                other.unlink()


def _is_recent(file: Path) -> bool:
    return abs(time.time() - file.stat().st_mtime) < MAX_AGE


def _relevant_settings(config: Config) -> dict[str, object]:
    settings = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in settings.items() if not key.startswith(IRRELEVANT)}


def _workload(dataset: Dataset) -> object:
    """Return the number of classes, and each image's file, size and number of objects."""
    return len(dataset.classes), [
        [
            (each.path, each.height, each.width, len(each.objects.boxes))
            for each in dataset.splits[use].records
        ]
        for use in ("train", "val")
    ]


def _machine(runtime: Runtime) -> object:
    """Return what identifies the hardware. The host name matters where machines share a home folder."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), cores, torch.get_num_threads()
    # A timing includes `train.accumulate`, which depends on the memory that other programs leave free.
    free_gib = available_gpu_memory(runtime.device) >> 30 if runtime.device.type == "cuda" else 0
    return platform.node(), cpu, str(runtime), free_gib  # `str` gives the device's name and the precision


def _software() -> object:
    """Return the libraries' versions, and the time of frcnn's last change, which also covers local edits."""
    changed = max((path.stat().st_mtime for path in Path(__file__).parents[1].rglob("*.py")), default=0)
    return platform.python_version(), torch.__version__, timm.__version__, changed
