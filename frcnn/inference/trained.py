"""Opening a trained run together with the data to score it on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config, override_config
from frcnn.data.dataset import load_for_scoring
from frcnn.data.records import Dataset
from frcnn.errors import UserError
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.weights import load_model, read_info
from frcnn.progress import Progress
from frcnn.runtime import Runtime, choose_runtime
from frcnn.training.run_folder import RunFolder, find_weights

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    run: RunFolder
    model: FasterRCNN
    runtime: Runtime
    dataset: Dataset  # its classes start with the model's


def open_run(path: Path | None, overrides: Sequence[str], progress: Progress) -> Trained:
    """`path` is a run folder, a weights file, or None for the newest run."""
    weights = find_weights(path)
    run, info = RunFolder(weights.parent), read_info(weights)
    log.info(
        "Using %s%s", "the newest run, " * (path is None), run.path if weights == run.weights else weights
    )
    if info.step < info.total_steps:
        log.warning(
            "Its training is unfinished: these weights are from step %d of %d.", info.step, info.total_steps
        )
    config = override_config(_on_any_machine(info.config), overrides)
    runtime = choose_runtime(config)
    dataset = load_for_scoring(config, progress, classes=info.classes, held_out=run.held_out_ids())

    records = dataset.splits["val"].records
    present = {dataset.classes[label] for record in records for label in record.objects.labels.tolist()}
    if unknown := sorted(present - set(info.classes)):
        if len(unknown) == len(present):
            raise UserError(
                f"The model knows none of the classes in {config.data.root}. "
                f"It has {', '.join(info.classes)}; the data has {', '.join(unknown)}."
            )
        log.warning("The model does not know these classes, which will score 0: %s", ", ".join(unknown))
    model = load_model(weights, config, len(info.classes)).to(runtime.device)
    return Trained(run, model, runtime, dataset)


def _on_any_machine(config: Config) -> Config:
    """A run that named its GPU still opens where there is none."""
    changes = ["device=auto"] * config.device.startswith("cuda") + ["precision=auto"] * (
        config.precision == "fp16"
    )
    return override_config(config, changes)
