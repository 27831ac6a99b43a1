"""From a config to a training that is ready for its next step, whether new or resumed."""

import json
import logging
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from frcnn.analysis.autoconfig import with_anchors_for, with_bags_for, with_limits_for
from frcnn.atomic import write_atomically
from frcnn.config import Config, dump_config, load_config, override_config
from frcnn.data.batch_sampler import steps_per_epoch
from frcnn.data.dataset import load_for_training
from frcnn.data.download import archives_for, fetch_coco_weights, fetch_missing
from frcnn.data.holdout import HeldOut, remember
from frcnn.data.problems import summarise
from frcnn.data.records import Dataset
from frcnn.errors import UserError
from frcnn.models.build import build_detector
from frcnn.models.timm_models import check_backbone_name
from frcnn.progress import Progress
from frcnn.run_folder import RunFolder, find_resumable, find_weights, require_free
from frcnn.runtime import Runtime
from frcnn.training.checkpoints import load_newest_checkpoint
from frcnn.training.distributed import ProcessGroup
from frcnn.training.resume import check_changes, fingerprint
from frcnn.training.trainer import Trainer
from frcnn.weights.file import WeightsInfo
from frcnn.weights.fine_tune import start_from

log = logging.getLogger(__name__)
FORMAT_VERSION = 1  # of run.json


class Request(NamedTuple):
    config: Config
    out: Path | None
    name: str
    resume: bool


class Job(NamedTuple):
    run: RunFolder
    dataset: Dataset
    trainer: Trainer
    epoch_steps: int
    held_out: HeldOut

    def weights_info(self) -> WeightsInfo:
        """What the weights file says of the trainer's current step."""
        trainer, category_ids = self.trainer, self.dataset.splits["train"].category_ids
        steps = trainer.steps_done, trainer.total_steps
        return WeightsInfo(trainer.config, self.dataset.classes, category_ids, *steps, self.held_out)


class _Start(NamedTuple):
    """What the leader decides for the group."""

    run: RunFolder
    config: Config
    model_state: dict[str, torch.Tensor]
    checkpoint: dict[str, Any] | None


def prepare(
    request: Request, runtime: Runtime, group: ProcessGroup, progress: Progress, stack: ExitStack
) -> Job:
    """The leader holds the run folder's lock and log on `stack`. Bad input is refused before one is made."""
    settings = request.config.train
    if settings.batch_size % (group.size * settings.accumulate):
        raise UserError(
            f"train.batch_size ({settings.batch_size}) is global, and must be a multiple of the {group.size} "
            f"processes times train.accumulate ({settings.accumulate})."
        )
    check_backbone_name(request.config.model.backbone)
    earlier = group.on_rank_zero(lambda: _open_earlier(request, stack))
    group.on_rank_zero(lambda: fetch_missing(archives_for(request.config.data), progress))
    group.on_rank_zero(lambda: None if earlier else fetch_coco_weights(settings.init_from, progress))
    dataset = group.together(lambda: load_for_training(request.config, progress))
    data = fingerprint(dataset)
    if len(set(group.from_each(lambda: zlib.crc32(json.dumps(data).encode())))) > 1:
        raise UserError(
            f"The ranks see different data in {request.config.data.root}. Give all the same copy."
        )

    record = {
        "format_version": FORMAT_VERSION,
        "auto_anchors": request.config.anchors.auto,
        "machine": {"processes": group.size, "device": runtime.device.type, "precision": runtime.precision},
        "data": data,
    }
    start = group.on_rank_zero(lambda: _start(request, earlier, dataset, record, stack))
    model = build_detector(start.config, len(dataset.classes), load_pretrained=False)
    model.load_state_dict(start.model_state)
    epoch_steps = steps_per_epoch(dataset.splits["train"].records, start.config)
    trainer = Trainer(model, start.config, runtime, settings.steps or settings.epochs * epoch_steps, group)
    if start.checkpoint is not None:
        trainer.load_state_dict(start.checkpoint)
    held_out = remember(dataset.splits["val"].records) if dataset.held_out else {}
    return Job(start.run, dataset, trainer, epoch_steps, held_out)


def _open_earlier(request: Request, stack: ExitStack) -> RunFolder | None:
    earlier = find_resumable(request.out, request.name) if request.resume else None
    if earlier is None:
        require_free(request.out)
    else:
        stack.enter_context(earlier.claimed())
    return earlier


def _start(
    request: Request, earlier: RunFolder | None, dataset: Dataset, record: dict[str, Any], stack: ExitStack
) -> _Start:
    config, checkpoint = override_config(request.config, dataset.overrides).with_absolute_paths(), None
    if earlier is None:
        config, anchors = with_anchors_for(config, dataset.splits["train"].records)
        config, counts = _with_counts(config, dataset)
        notes = [*_data_notes(dataset), anchors, *counts]
    else:
        config, notes = _continue(earlier, config, dataset, record)
        checkpoint = _checkpoint_of(earlier)

    if checkpoint is None:
        model_state, origin = _initial_weights(config, dataset.classes)
    else:
        model_state, origin = checkpoint["model"], f"Resuming after step {checkpoint['steps_done']}."

    run = earlier or stack.enter_context(RunFolder.create(request.out, request.name))
    if dataset.held_out:
        write_atomically(
            run.holdout,
            json.dumps({str(each.id): each.path for each in dataset.splits["val"].records}, indent=0),
        )
    write_atomically(run.record, json.dumps(record))
    write_atomically(run.config, dump_config(config))  # last, as it marks the folder as a run
    for note in filter(None, [*notes, origin]):
        log.info("%s", note)
    return _Start(run, config, model_state, checkpoint)


def _with_counts(config: Config, dataset: Dataset) -> tuple[Config, list[str]]:
    train, val = (dataset.splits[use].records for use in ("train", "val"))
    config, bags = with_bags_for(config, train)
    config, limits = with_limits_for(config, train + val)
    return config, [bags, limits]


def _continue(
    run: RunFolder, config: Config, dataset: Dataset, now: dict[str, Any]
) -> tuple[Config, list[str]]:
    """The config to go on with, and notes on harmless changes."""
    before = load_config(run.config)
    try:
        record = json.loads(run.record.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"{run.record} is missing or damaged. Start anew with train.init_from={run.path}"
        ) from error
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{run.path} has format version {record['format_version']}. Upgrade frcnn to resume it."
        )
    if config.anchors.auto and record["auto_anchors"]:
        config = config.model_copy(update={"anchors": before.anchors})
    config, _ = _with_counts(config, dataset)
    changes = check_changes(run.path, before, config, record, now)
    return config, [f"Changed, and accepted: {change}" for change in changes]


def _checkpoint_of(run: RunFolder) -> dict[str, Any] | None:
    checkpoint = load_newest_checkpoint(run.checkpoints)
    if checkpoint is None and run.weights.exists():
        raise UserError(
            f"{run.path} has weights but no whole checkpoint, and starting again would overwrite them. "
            f"Use another --out, with train.init_from={run.path} to start from those weights."
        )
    return checkpoint


def _initial_weights(config: Config, classes: list[str]) -> tuple[dict[str, torch.Tensor], str]:
    torch.manual_seed(config.seed)
    source = config.train.init_from and find_weights(config.train.init_from)
    model = build_detector(config, len(classes), load_pretrained=source is None)
    note = start_from(source, model, config, classes) if source else ""
    return model.state_dict(), note


def _data_notes(dataset: Dataset) -> list[str]:
    train, val = dataset.splits["train"], dataset.splits["val"]
    notes = [
        f"{dataset.format.upper()} data, {len(dataset.classes)} class{'es' * (len(dataset.classes) != 1)}: "
        f"{len(train.records)} images to train on ({train.name}), "
        f"{len(val.records)} to validate on ({val.name})."
    ]
    if dataset.held_out:
        notes.append("There is no validation split, so those were held out by seed. holdout.json lists them.")
    if dataset.problems:
        notes.append(f"In the data (`frcnn check` lists all):\n{summarise(dataset.problems, examples=3)}")
    return notes
