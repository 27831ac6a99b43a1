"""Connecting the automatic settings to the trainer, which they need in order to time a config."""

from functools import partial

from frcnn.autoconfig.fitting import RunPlan, fit_config
from frcnn.autoconfig.limits import with_limits_for
from frcnn.autoconfig.planning import Machine, Timing
from frcnn.autoconfig.timing_cache import cached_timing
from frcnn.config import Config
from frcnn.data.records import Dataset
from frcnn.models.parts import Parts
from frcnn.training import budget
from frcnn.training.timing import measure
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime


def fit_run(
    config: Config,
    dataset: Dataset,
    runtime: Runtime,
    parts: Parts,
    processes: int,
    started: float,
    progress: Progress,
    dry_run: bool = False,
) -> RunPlan:
    """Return the plan of a new run on this machine. `started` is when the command began, by `budget.now`."""
    records = dataset.splits["train"].records
    # The speed of a caller's own Python code can change between runs, so its timing is not remembered.
    has_own_code = bool(parts.names()) or any(record.source is not None for record in records)

    def timer(option: Config) -> Timing:
        option, _ = with_limits_for(option, records)  # higher limits make a step slower
        time_it = partial(measure, option, dataset, runtime, parts, processes, progress)
        return time_it() if has_own_code else cached_timing(option, dataset, runtime, processes, time_it)

    machine = Machine(runtime.device.type == "cuda", processes, timer, lambda: budget.now() - started)
    return fit_config(config, dataset, machine, own_backbone=parts.backbone is not None, always_time=dry_run)
