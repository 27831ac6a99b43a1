"""Starts a new run. `start_run` has every step, in order, from the caller's config to the first batch."""

import logging
import uuid
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from frcnn.autoconfig.choices import is_stated
from frcnn.autoconfig.summary import plan_figures, report_plan
from frcnn.config import Config, with_settings
from frcnn.data.discovery.download import fetch_coco_weights
from frcnn.data.problems import brief_summary, counted, full_list
from frcnn.data.records import Dataset
from frcnn.data.splits.history import History
from frcnn.data.splits.leaks import DividedData, look_alike_note
from frcnn.models.build import build_detector
from frcnn.models.parts import Parts
from frcnn.models.timm_models import check_backbone_name
from frcnn.training.calibration import calibrate
from frcnn.training.changes import describe_request
from frcnn.training.distributed import ProcessGroup
from frcnn.training.fine_tuning import log_dropped_classes, measure_earlier_model
from frcnn.training.fitting import fit_run
from frcnn.training.job import Job, Request
from frcnn.training.setup import (
    RunRecord,
    build_job,
    check_batch_size,
    describe_inputs,
    read_data,
    write_run_files,
)
from frcnn.utils.runtime import Runtime
from frcnn.weights.file import is_torchvision, read_info, read_weights
from frcnn.weights.fine_tune import inherit, start_from
from frcnn.weights.history import inherited_history
from frcnn.weights.migrations import RECORD_VERSION
from frcnn.weights.run_folder import RunFolder, find_weights, require_free

log = logging.getLogger(__name__)


def start_run(request: Request, runtime: Runtime, group: ProcessGroup, stack: ExitStack) -> Job:
    """Return a new run's job. Bad input is refused before the run folder is made.

    The first process makes every decision and writes every file. It holds the folder's lock on `stack`.
    """
    group.on_rank_zero(lambda: require_free(request.out))
    given, data = _read_inputs(request, group)
    dataset, parts, progress = data.dataset, request.parts, request.progress

    def create() -> tuple[RunFolder, Config, RunRecord, dict[str, Tensor]]:
        plan = fit_run(given, dataset, runtime, parts, group.size, request.started, progress)
        fine_tuning, scored = measure_earlier_model(plan.config, dataset, parts, runtime, progress)
        weights, weights_note = initial_weights(plan.config, dataset, parts)
        record = describe_inputs(data, request, runtime, group.size) | {
            "format_version": RECORD_VERSION,
            "first_version": RECORD_VERSION,
            "run_id": uuid.uuid4().hex,
            "requested": describe_request(request.config),
            "auto_anchors": given.anchors.auto,
            "budget": plan.record()["budget"],
            "fine_tuning": fine_tuning,
            "scored_images": scored,
        }
        run = stack.enter_context(RunFolder.create(request.out, request.name))
        write_run_files(run, plan.config, record, data)

        _log_inputs(given, dataset)
        report_plan(plan, runtime)
        if fine_tuning:
            log.info("%s", weights_note)
            log_dropped_classes(fine_tuning)
        return run, plan.config, record, weights

    run, config, record, weights = group.on_rank_zero(create)
    return build_job(run, config, record, dataset, weights, request, runtime, group)


def dry_run(request: Request, runtime: Runtime, group: ProcessGroup) -> dict[str, Any]:
    """Log what `start_run` would choose, and return the figures. No run folder is made."""
    given, (dataset, _, _) = _read_inputs(request, group)

    def describe() -> dict[str, Any]:
        parts, started, progress = request.parts, request.started, request.progress
        plan = fit_run(given, dataset, runtime, parts, group.size, started, progress, dry_run=True)
        _log_inputs(given, dataset)
        report_plan(plan, runtime, dry_run=True)
        return plan_figures(plan, runtime)

    return group.on_rank_zero(describe)


def _read_inputs(request: Request, group: ProcessGroup) -> tuple[Config, DividedData]:
    """Return the config and the data. The config now has the settings from the data and `train.init_from`."""
    if not request.config.auto or is_stated(request.config, "train.batch_size"):
        check_batch_size(request.config, group.size)
    config, inherited = group.on_rank_zero(lambda: _inherit(request))
    data = read_data(config, request, inherited, None, group)
    settings = dict(data.dataset.settings)
    if request.parts.names():  # A CUDA graph would run the Python code of the caller's parts only once.
        settings |= {"train.cuda_graphs": False, "train.compile": bool(config.train.compile)}
    return with_settings(config, settings).with_absolute_paths(), data


def _inherit(request: Request) -> tuple[Config, History]:
    """Return the config with the architecture of the train.init_from run, and the history of that run."""
    config = request.config
    fetch_coco_weights(config.train.init_from, request.progress)
    # A shipped config that gives its own weights already has their architecture.
    if config.train.init_from and is_stated(config, "train.init_from"):
        config = inherit(config, read_weights(find_weights(config.train.init_from))[0].config)
    check_backbone_name(config.model.backbone)
    return config, inherited_history(config, request.progress)


def initial_weights(config: Config, dataset: Dataset, parts: Parts) -> tuple[dict[str, Tensor], str]:
    """Return the initial weights, and a message that lists the untrained layers if the run fine-tunes."""
    torch.manual_seed(config.seed)
    source = config.train.init_from and find_weights(config.train.init_from)
    if source and not is_torchvision(source):
        parts.require(read_info(source).parts, source)
    model = build_detector(config, len(dataset.classes), load_pretrained=source is None, parts=parts)
    note = start_from(source, model, config, dataset.classes) if source else ""
    if source is None and config.model.pretrained and parts.backbone is None:
        calibrate(model, dataset.splits["train"].records, config.input)
    return model.state_dict(), note


def _log_inputs(config: Config, dataset: Dataset) -> None:
    """Log the size of the data, its problems, and the user's settings that will have no effect."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    log.info(
        "%s data with %s: %s to train on ('%s'), and %d to validate on (%s).",
        dataset.format.upper(),
        counted(len(dataset.classes), "class"),
        counted(len(train.records), "image"),
        train.name,
        len(val.records),
        "held out from the same split" if dataset.held_out else f"'{val.name}'",
    )
    if val.similar_ids:
        log.info("%s", look_alike_note(len(val.similar_ids), len(val.records)))
    if summary := brief_summary(dataset.problems, config.data.roots, max_kinds=2):
        log.info("%s", summary)
    if dataset.hint:
        log.info("%s", dataset.hint)
    if dataset.problems:
        log.debug("All problems in the data:\n%s", full_list(dataset.problems))
    if ignored := config.ignored_keys(Config()):
        log.warning("These settings have no effect on %s: %s", config.kind_of_model, ", ".join(ignored))
