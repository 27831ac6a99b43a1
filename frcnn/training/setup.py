"""The steps that new and resumed runs share: reading the data, writing the folder, building the job."""

import json
import zlib
from typing import Any

import numpy as np
from torch import Tensor

from frcnn.autoconfig.planning import Timing
from frcnn.config import Config, dump_config
from frcnn.data.dataset import load_and_divide
from frcnn.data.discovery.download import archives_for, fetch_missing
from frcnn.data.loader.batch_sampler import steps_per_epoch
from frcnn.data.loader.transforms import input_size
from frcnn.data.own_data import for_training
from frcnn.data.records import Dataset
from frcnn.data.splits.checksums import record_checksum
from frcnn.data.splits.history import History
from frcnn.data.splits.leaks import DividedData, Division
from frcnn.models.build import build_detector
from frcnn.training.budget import Budget
from frcnn.training.distributed import ProcessGroup
from frcnn.training.job import Job, Request
from frcnn.training.trainer import Trainer
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.utils.runtime import Runtime
from frcnn.weights.history_file import write_history
from frcnn.weights.metadata import split_settings
from frcnn.weights.run_folder import RunFolder

RunRecord = dict[str, Any]  # the content of run.json


def check_batch_size(config: Config, processes: int) -> None:
    """Raise unless the batch can be divided evenly among the processes and their micro-batches."""
    train = config.train
    if train.batch_size % (processes * train.accumulate):
        raise UserError(
            f"train.batch_size ({train.batch_size}) counts the images of all processes together. Make it a "
            f"multiple of the {processes} processes times train.accumulate ({train.accumulate})."
        )


def read_data(
    config: Config, request: Request, inherited: History, division: Division | None, group: ProcessGroup
) -> DividedData:
    """Download the data if needed, and then read it and divide it in every process."""

    def read() -> DividedData:
        given = None if request.data is None else for_training(request.data, config, request.progress)
        return load_and_divide(config, request.progress, inherited, division, given)

    if request.data is None:
        group.on_rank_zero(lambda: fetch_missing(archives_for(config.data), request.progress))
    data = group.together(read)
    if group.size > 1:
        checksums = group.from_each(lambda: zlib.crc32(json.dumps(_fingerprint(data.dataset)).encode()))
        if len(set(checksums)) > 1:
            raise UserError(
                f"The processes see different data in {config.data.root or 'data='}. "
                "Give every host the same copy."
            )
    return data


def describe_inputs(data: DividedData, request: Request, runtime: Runtime, processes: int) -> RunRecord:
    """Return the entries of run.json that a resumed run is compared with."""
    return {
        "machine": {"processes": processes, "device": runtime.device.type, "precision": runtime.precision},
        "data": _fingerprint(data.dataset),
        "own": request.python_objects(),
        "division": data.division._asdict(),
    }


def _fingerprint(dataset: Dataset) -> dict[str, Any]:
    """Return the classes and, for each split, a checksum of every image in order."""
    checksums = {
        use: {str(record.id): record_checksum(record) for record in split.records}
        for use, split in dataset.splits.items()
    }
    return {"classes": dataset.classes, **checksums}


def write_run_files(run: RunFolder, config: Config, record: RunRecord, data: DividedData) -> None:
    """Write the files that describe a run. config.yaml comes last, because it marks the folder as a run."""
    if data.dataset.held_out:
        paths = {str(image.id): image.path for image in data.dataset.splits["val"].records}
        write_atomically(run.holdout, json.dumps(paths, indent=0))
    write_history(run.history, data.history, record["run_id"], split_settings(config)[1])
    write_atomically(run.record, json.dumps(record))
    write_atomically(run.config, dump_config(config))


def build_job(
    run: RunFolder,
    config: Config,
    record: RunRecord,
    dataset: Dataset,
    weights: dict[str, Tensor],
    request: Request,
    runtime: Runtime,
    group: ProcessGroup,
    seconds_spent: float = 0,
) -> Job:
    """Return the job with its model and trainer. `seconds_spent` is the time that earlier commands used."""
    images = dataset.splits["train"].records
    model = build_detector(config, len(dataset.classes), load_pretrained=False, parts=request.parts)
    model.load_state_dict(weights)
    epoch_steps = steps_per_epoch(images, config)
    total_steps = config.train.steps or config.train.epochs * epoch_steps
    trainer = Trainer(model, config, runtime, total_steps, group, records=images)
    budget = None
    if config.train.minutes and record["budget"]:
        timing, most_steps = Timing(*record["budget"]["timing"]), record["budget"]["most"]
        budget = Budget(config.train.minutes, request.started, seconds_spent, timing, most_steps)
        budget.scored_images = record.get("scored_images")
    scales = [input_size(each.height, each.width, config.input)[0] / each.height for each in images]
    scale = config.input.tile_zoom if config.input.tile else float(f"{np.median(scales):.3g}")
    return Job(run, record["run_id"], dataset, trainer, epoch_steps, scale, request, budget)
