"""Resumes a run. `resume_run` has every step, in order, from the run folder to the next batch."""

import logging
import math
from contextlib import ExitStack
from typing import Any

from frcnn.config import Config, with_settings
from frcnn.data.splits.history import History, merged
from frcnn.data.splits.leaks import Division
from frcnn.training.changes import check_changes, resumed_config
from frcnn.training.checkpoints import load_newest_checkpoint
from frcnn.training.distributed import ProcessGroup
from frcnn.training.job import Job, Request
from frcnn.training.new_run import initial_weights
from frcnn.training.setup import (
    RunRecord,
    build_job,
    check_batch_size,
    describe_inputs,
    read_data,
    write_run_files,
)
from frcnn.training.trial import working_runtime
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.utils.runtime import Runtime
from frcnn.weights.file import read_info, shareable_copy
from frcnn.weights.history import starts_from_run
from frcnn.weights.history_file import read_history
from frcnn.weights.migrations import history_in_old_record, read_record, read_run_config
from frcnn.weights.run_folder import RunFolder

log = logging.getLogger(__name__)


def resume_run(
    run: RunFolder, request: Request, runtime: Runtime, group: ProcessGroup, stack: ExitStack
) -> Job | None:
    """Return the job that continues `run`, or None if the run has finished.

    The settings are the run's own, with the changes that the request makes. A change that would alter the
    result is refused. The first process holds the folder's lock on `stack`, and reads and writes its files.
    """
    saved, earlier, history = group.on_rank_zero(lambda: _open(stack.enter_context(run.claimed())))
    config = resumed_config(saved, earlier, request.config)
    check_batch_size(config, group.size)
    if config.precision != request.config.precision:
        runtime = working_runtime(config)

    division = Division(**earlier["division"])
    if (config.data.val or ("holdout",)) != (saved.data.val or ("holdout",)):  # Both can mean a holdout.
        division = Division(division.left_out, held_out=None)
    # A run that saved no pixel range must not have one fitted now.
    reading = (
        config if config.input.pixel_range else with_settings(config, {"input.pixel_range": "per_image"})
    )
    data = read_data(reading, request, history, division, group)
    record = earlier | describe_inputs(data, request, runtime, group.size)
    record.pop("inherited", None)  # Format 2 kept the history there.

    was_subset = (record.get("scored_images") or math.inf) < len(earlier["data"]["val"])
    has_new_share = was_subset and config.eval.time_share != saved.eval.time_share
    if has_new_share or record["data"]["val"] != earlier["data"]["val"]:  # Other images will be scored.
        record["scored_images"] = None
        record["fine_tuning"] = record["fine_tuning"] and record["fine_tuning"] | {"before": None}

    def reopen() -> dict[str, Any] | None:
        accepted = check_changes(run, saved, earlier, config, record)
        if run.metrics.exists():
            return None
        checkpoint = _newest_checkpoint(run) or {
            "model": initial_weights(config, data.dataset, request.parts)[0]
        }
        # The earlier validation images may have selected the best weights, so they are remembered too.
        seen = data.history._replace(validation=merged(history.validation, data.history.validation))
        write_run_files(run, config, record, data._replace(history=seen))
        _upgrade_weights(run, record["run_id"])
        if accepted:
            log.info("These changes leave the training as it is, and are accepted: %s", "; ".join(accepted))
        log.info("Resuming after step %d.", checkpoint.get("steps_done", 0))
        return checkpoint

    checkpoint = group.on_rank_zero(reopen)
    if checkpoint is None:
        return None
    weights, spent = checkpoint["model"], checkpoint.get("seconds", 0)
    job = build_job(run, config, record, data.dataset, weights, request, runtime, group, spent)
    if "steps_done" in checkpoint:
        job.trainer.load_state_dict(checkpoint)
    return job


def _open(run: RunFolder) -> tuple[Config, RunRecord, History]:
    """Return the run's settings, its run.json, and the history of its images."""
    record = read_record(run)
    config = read_run_config(run, record["first_version"])
    if run.history.exists():
        return config, record, read_history(run.history)
    return config, record, history_in_old_record(record, starts_from_run(config))


def _newest_checkpoint(run: RunFolder) -> dict[str, Any] | None:
    """Return the checkpoint to resume from, or None if the run stopped before it saved anything."""
    checkpoint = load_newest_checkpoint(run.checkpoints)
    if checkpoint is None and run.weights.exists():
        raise UserError(
            f"{run.path} has weights but no undamaged checkpoint, and starting again would overwrite them. "
            f"To start a new run from those weights, give another --out and train.init_from={run.path}"
        )
    return checkpoint


def _upgrade_weights(run: RunFolder, run_id: str) -> None:
    """Rewrite the run's weights of an older format, to take the private data out of them."""
    for path in (run.weights, run.best_weights):
        if path.exists() and read_info(path).run_id is None:
            write_atomically(path, shareable_copy(path, run_id))
