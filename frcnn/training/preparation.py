"""From a config to a training that is ready for its next step, whether new or resumed."""

import json
import logging
import zlib
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from frcnn.autoconfig.choices import is_stated
from frcnn.autoconfig.planning import Timing
from frcnn.config import Config, dump_config, override_config
from frcnn.data.dataset import load_gated
from frcnn.data.discovery.download import archives_for, fetch_coco_weights, fetch_missing
from frcnn.data.loader.batch_sampler import steps_per_epoch
from frcnn.data.own_data import for_training
from frcnn.data.problems import summarise
from frcnn.data.records import Dataset
from frcnn.data.splits.history import History
from frcnn.data.splits.holdout import remember
from frcnn.data.splits.leaks import Gated
from frcnn.models.build import build_detector
from frcnn.models.parts import Parts
from frcnn.models.timm_models import check_backbone_name
from frcnn.training.budget import Budget
from frcnn.training.calibration import calibrate
from frcnn.training.checkpoints import load_newest_checkpoint
from frcnn.training.distributed import ProcessGroup
from frcnn.training.fitting import Fitted, fit, with_counts
from frcnn.training.job import Job, Request
from frcnn.training.resume import Earlier, check_changes, fingerprint
from frcnn.training.trainer import Trainer
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime
from frcnn.weights.file import is_torchvision, read_info, read_weights
from frcnn.weights.fine_tune import inherit, start_from
from frcnn.weights.history import inherited_history
from frcnn.weights.migrations import RECORD_VERSION
from frcnn.weights.run_folder import RunFolder, find_resumable, find_weights, require_free

log = logging.getLogger(__name__)


class _Start(NamedTuple):
    """What rank 0 decides for the group."""

    run: RunFolder
    config: Config
    model_state: dict[str, torch.Tensor] | None  # None for a finished run
    checkpoint: dict[str, Any] | None
    budget: dict[str, Any] | None  # as run.json holds it


def prepare(
    request: Request, runtime: Runtime, group: ProcessGroup, progress: Progress, stack: ExitStack
) -> Job:
    """Rank 0 holds the run folder's lock and log on `stack`. Bad input is refused before one is made."""
    if not request.config.auto or is_stated(request.config, "train.batch_size"):
        _check_batch(request.config, group)
    earlier = group.on_rank_zero(lambda: _open_earlier(request, stack))
    config, inherited, (dataset, history, division) = _read(request, earlier, group, progress)
    data = fingerprint(dataset)
    if len(set(group.from_each(lambda: zlib.crc32(json.dumps(data).encode())))) > 1:
        raise UserError(
            f"The ranks see different data in {request.config.data.root or 'data='}. Give all the same copy."
        )

    record = {
        "format_version": RECORD_VERSION,
        "first_version": earlier.record["first_version"] if earlier else RECORD_VERSION,
        "auto_anchors": earlier.record["auto_anchors"] if earlier else config.anchors.auto,
        "machine": {"processes": group.size, "device": runtime.device.type, "precision": runtime.precision},
        "data": data,
        "own": request.own(),
        "division": division._asdict(),
        "inherited": inherited.to_json(),
    }
    if earlier:
        _check_batch(config, group)
    origin = earlier or group.on_rank_zero(lambda: _fit(request, config, dataset, runtime, group, progress))
    start = group.on_rank_zero(lambda: _start(request, config, origin, dataset, record, stack))
    model = build_detector(start.config, len(dataset.classes), load_pretrained=False, parts=request.parts)
    if start.model_state is not None:
        model.load_state_dict(start.model_state)
    epoch_steps = steps_per_epoch(dataset.splits["train"].records, start.config)
    settings = start.config.train
    trainer = Trainer(model, start.config, runtime, settings.steps or settings.epochs * epoch_steps, group)
    budget = None
    if settings.minutes and start.budget:
        spent, timing = (start.checkpoint or {}).get("seconds", 0), Timing(*start.budget["timing"])
        budget = Budget(settings.minutes, request.started, spent, timing, start.budget["most"])
    if start.checkpoint is not None:
        trainer.load_state_dict(start.checkpoint)
    held_out = remember(dataset.splits["val"].records) if dataset.held_out else {}
    return Job(start.run, dataset, trainer, epoch_steps, held_out, history, request, budget)


def dry_run(request: Request, runtime: Runtime, group: ProcessGroup, progress: Progress) -> dict[str, Any]:
    """Says what a new run would begin by saying, and returns its figures."""
    if not request.config.auto or is_stated(request.config, "train.batch_size"):
        _check_batch(request.config, group)
    config, _, (dataset, _, _) = _read(request, None, group, progress)
    fitted = group.on_rank_zero(lambda: _fit(request, config, dataset, runtime, group, progress, True))
    for note in filter(None, fitted.notes):
        log.info("%s", note)
    return fitted.figures(dataset, runtime)


def _check_batch(config: Config, group: ProcessGroup) -> None:
    settings = config.train
    if settings.batch_size % (group.size * settings.accumulate):
        raise UserError(
            f"train.batch_size ({settings.batch_size}) is global, and must be a multiple of the {group.size} "
            f"processes times train.accumulate ({settings.accumulate})."
        )


def _read(
    request: Request, earlier: Earlier | None, group: ProcessGroup, progress: Progress
) -> tuple[Config, History, Gated]:
    """The config with what it inherits, the history of `train.init_from`, and the data."""
    init_from = request.config.train.init_from
    group.on_rank_zero(lambda: None if earlier else fetch_coco_weights(init_from, progress))
    config = earlier.completed(request.config) if earlier else _with_architecture(request.config, group)
    check_backbone_name(config.model.backbone)
    if request.parts.names():  # a graph would run their Python code once only
        config = override_config(
            config,
            ["train.cuda_graphs=false", *["train.compile=false"] * (not config.train.compile)],
            stated=False,
        )
    if request.data is None:
        group.on_rank_zero(lambda: fetch_missing(archives_for(config.data), progress))
    inherited = (
        earlier.inherited if earlier else group.on_rank_zero(lambda: inherited_history(config, progress))
    )
    reading = config
    if earlier and config.input.pixel_range is None and earlier.config.input.pixel_range is None:
        reading = override_config(config, ["input.pixel_range=per_image"])  # as the run began
    given = group.together(
        lambda: None if request.data is None else for_training(request.data, reading, progress)
    )
    division = earlier and earlier.division(config)
    return (
        config,
        inherited,
        group.together(lambda: load_gated(reading, progress, inherited, division, given)),
    )


def _fit(
    request: Request,
    config: Config,
    dataset: Dataset,
    runtime: Runtime,
    group: ProcessGroup,
    progress: Progress,
    always_time: bool = False,
) -> Fitted:
    notes = [*_data_notes(dataset), _inheritance_note(request.config, config)]
    fitted = fit(request, _for_data(config, dataset), dataset, runtime, group.size, progress, always_time)
    return fitted._replace(notes=notes + fitted.notes)


def _for_data(config: Config, dataset: Dataset) -> Config:
    return override_config(config, dataset.overrides).with_absolute_paths()


def _open_earlier(request: Request, stack: ExitStack) -> Earlier | None:
    run = find_resumable(request.out, request.name) if request.resume else None
    if run is None:
        require_free(request.out)
        return None
    return Earlier.read(stack.enter_context(run.claimed()))


def _with_architecture(config: Config, group: ProcessGroup) -> Config:
    """That of `train.init_from`. A shipped config that names its own weights was written for them."""
    if not config.stated().get("train", {}).get("init_from"):
        return config
    source = group.on_rank_zero(lambda: read_weights(find_weights(config.train.init_from))[0].config)
    return inherit(config, source)


def _start(
    request: Request,
    config: Config,
    origin: Earlier | Fitted,
    dataset: Dataset,
    record: dict[str, Any],
    stack: ExitStack,
) -> _Start:
    ignored, checkpoint = config.ignored_keys(Config()), None
    earlier = origin if isinstance(origin, Earlier) else None
    if isinstance(origin, Fitted):
        config, notes, record = origin.config, origin.notes, record | origin.record(dataset)
    else:
        config, _ = with_counts(_for_data(config, dataset), dataset)
        record = record | {key: origin.record[key] for key in ("chosen", "budget")}
        notes = [f"Changed, and accepted: {change}" for change in check_changes(origin, config, record)]
        if origin.finished:
            return _Start(origin.run, config, None, None, None)
        checkpoint = _checkpoint_of(origin.run)

    if checkpoint is None:
        model_state, source = _initial_weights(config, dataset, request.parts)
    else:
        model_state, source = checkpoint["model"], f"Resuming after step {checkpoint['steps_done']}."

    run = earlier.run if earlier else stack.enter_context(RunFolder.create(request.out, request.name))
    if dataset.held_out:
        write_atomically(
            run.holdout,
            json.dumps({str(each.id): each.path for each in dataset.splits["val"].records}, indent=0),
        )
    write_atomically(run.record, json.dumps(record))
    write_atomically(run.config, dump_config(config))  # last, as it marks the folder as a run
    for note in filter(None, [*notes, source]):
        log.info("%s", note)
    if ignored:
        log.warning(
            "%s with %s matching has no use for %s, which will change nothing.",
            config.model.detector,
            config.anchor_target.matching,
            ", ".join(ignored),
        )
    return _Start(run, config, model_state, checkpoint, record["budget"])


def _inheritance_note(asked: Config, config: Config) -> str:
    sections = [name for name, section in config.model_dump().items() if section != asked.model_dump()[name]]
    note = f"Took these sections from train.init_from, but for the keys that you set: {', '.join(sections)}."
    return note if sections else ""


def _checkpoint_of(run: RunFolder) -> dict[str, Any] | None:
    checkpoint = load_newest_checkpoint(run.checkpoints)
    if checkpoint is None and run.weights.exists():
        raise UserError(
            f"{run.path} has weights but no whole checkpoint, and starting again would overwrite them. "
            f"Use another --out, with train.init_from={run.path} to start from those weights."
        )
    return checkpoint


def _initial_weights(config: Config, dataset: Dataset, parts: Parts) -> tuple[dict[str, torch.Tensor], str]:
    classes = dataset.classes
    torch.manual_seed(config.seed)
    source = config.train.init_from and find_weights(config.train.init_from)
    if source and not is_torchvision(source):
        parts.require(read_info(source).parts, source)
    model = build_detector(config, len(classes), load_pretrained=source is None, parts=parts)
    note = start_from(source, model, config, classes) if source else ""
    if source is None and config.model.pretrained and parts.backbone is None:
        calibrate(model, dataset.splits["train"].records, config.input)
    return model.state_dict(), note


def _data_notes(dataset: Dataset) -> list[str]:
    train, val = dataset.splits["train"], dataset.splits["val"]
    notes = [
        f"{dataset.format.upper()} data, {len(dataset.classes)} class{'es' * (len(dataset.classes) != 1)}: "
        f"{len(train.records)} images to train on ({train.name}), "
        f"{len(val.records)} to validate on ({val.name})."
    ]
    if dataset.held_out:
        notes.append("Those were held out of the training split, by seed. holdout.json lists them.")
    if dataset.problems:
        notes.append(f"In the data (`frcnn check` lists all):\n{summarise(dataset.problems, examples=3)}")
    return notes
