"""Opening a trained run together with the data to score it on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config, override_config
from frcnn.data.dataset import load_for_scoring
from frcnn.data.records import Dataset
from frcnn.data.splits import NoSuchSplit
from frcnn.errors import UserError
from frcnn.inference.engine import Engine
from frcnn.inference.opening import open_weights
from frcnn.progress import Progress
from frcnn.run_folder import RunFolder
from frcnn.weights.file import WeightsInfo

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    run: RunFolder
    engine: Engine
    dataset: Dataset  # its classes start with the model's


def open_run(path: Path | None, overrides: Sequence[str], progress: Progress) -> Trained:
    """`open_weights`, with the data to score them on."""
    weights, info, engine = open_weights(path, overrides)
    config = engine.config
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
    return Trained(RunFolder(weights.parent), engine, dataset)


def _load_data(config: Config, info: WeightsInfo, progress: Progress) -> Dataset:
    try:
        return load_for_scoring(config, progress, classes=info.classes, held_out=info.held_out)
    except NoSuchSplit:
        if config.data.root == info.config.data.root or config.data.val != info.config.data.val:
            raise
    # The run's split names belong to its own dataset, and this is another.
    unnamed = override_config(config, ["data.train=null", "data.val=null"])
    return load_for_scoring(unnamed, progress, classes=info.classes, held_out=info.held_out)
