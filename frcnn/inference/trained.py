"""Opening trained weights, alone or with the data to score them on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config, override_config
from frcnn.data.dataset import load_for_scoring
from frcnn.data.records import Dataset
from frcnn.data.splits import NoSuchSplit
from frcnn.errors import UserError
from frcnn.models.detector import Detector
from frcnn.models.weights import WeightsInfo, load_model, read_weights
from frcnn.progress import Progress
from frcnn.run_folder import RunFolder, find_weights
from frcnn.runtime import Runtime, choose_runtime

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    weights: Path
    info: WeightsInfo
    model: Detector
    runtime: Runtime


class Trained(NamedTuple):
    run: RunFolder
    model: Detector
    runtime: Runtime
    dataset: Dataset  # its classes start with the model's


def open_weights(path: Path | None, overrides: Sequence[str]) -> Opened:
    """`path` is a run folder, a weights file, or None for the newest run."""
    weights = find_weights(path)
    run, (info, tensors) = RunFolder(weights.parent), read_weights(weights)
    log.info(
        "Using %s%s", "the newest run, " * (path is None), run.path if weights == run.weights else weights
    )
    if info.step < info.total_steps:
        log.warning(
            "Its training is unfinished: these weights are from step %d of %d.", info.step, info.total_steps
        )
    config = override_config(_on_any_machine(info.config), overrides)
    for section in ("model", "anchors", "roi_head"):
        if getattr(config, section).model_dump() != getattr(info.config, section).model_dump():
            log.warning("The weights came with other '%s' settings, so expect low scores.", section)
    if config.anchor_offset_units != info.config.anchor_offset_units:
        raise UserError("The matching is part of the weights. Remove that override, or train again with it.")
    runtime = choose_runtime(config)
    return Opened(weights, info, load_model(tensors, config, len(info.classes)).to(runtime.device), runtime)


def open_run(path: Path | None, overrides: Sequence[str], progress: Progress) -> Trained:
    """`open_weights`, with the data to score them on."""
    weights, info, model, runtime = open_weights(path, overrides)
    config = model.config
    dataset = _load_data(config, info, progress)
    log.info("Scoring '%s' of %s", dataset.splits["val"].name, config.data.root)

    records = dataset.splits["val"].records
    present = {dataset.classes[label] for record in records for label in record.objects.labels.tolist()}
    if unknown := sorted(present - set(info.classes)):
        if len(unknown) == len(present):
            raise UserError(
                f"The model knows none of the classes in {config.data.root}. "
                f"It has {', '.join(info.classes)}; the data has {', '.join(unknown)}."
            )
        log.warning("The model does not know these classes, which will score 0: %s", ", ".join(unknown))
    return Trained(RunFolder(weights.parent), model, runtime, dataset)


def _load_data(config: Config, info: WeightsInfo, progress: Progress) -> Dataset:
    try:
        return load_for_scoring(config, progress, classes=info.classes, held_out=info.held_out)
    except NoSuchSplit:
        if config.data.root == info.config.data.root or config.data.val != info.config.data.val:
            raise
    # The run's split names belong to its own dataset, and this is another.
    unnamed = override_config(config, ["data.train=null", "data.val=null"])
    return load_for_scoring(unnamed, progress, classes=info.classes, held_out=info.held_out)


def _on_any_machine(config: Config) -> Config:
    """A run that named its GPU still opens where there is none."""
    if config.device.startswith("cuda"):
        config = override_config(config, ["device=auto"])
    return override_config(config, ["precision=auto"]) if config.precision == "fp16" else config
