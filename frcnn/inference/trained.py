"""Opening a trained run together with the data to score it on."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple

from frcnn.config import Config, override_config
from frcnn.data.dataset import load_for_scoring
from frcnn.data.images.pictures import as_pixels
from frcnn.data.own_data import for_scoring
from frcnn.data.records import Dataset
from frcnn.data.samples import Data
from frcnn.data.splits.leaks import gate_scoring
from frcnn.data.splits.selection import NoSuchSplit
from frcnn.inference.engine import AnyEngine, Engine
from frcnn.inference.opening import Opened, SomeEngine, open_weights
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.exported import is_onnx
from frcnn.weights.file import WeightsInfo
from frcnn.weights.history import history_of
from frcnn.weights.run_folder import RunFolder

log = logging.getLogger(__name__)


class Trained(NamedTuple, Generic[SomeEngine]):
    run: RunFolder
    engine: SomeEngine
    dataset: Dataset  # its classes start with the model's


def open_run(
    path: Path | None,
    overrides: Sequence[str],
    progress: Progress,
    data: Data | None = None,
    parts: Parts | None = None,
) -> Trained[Engine]:
    """`open_weights`, with the data to score them on."""
    return with_data(open_weights(path, overrides, parts), data, progress)


def with_data(opened: Opened[SomeEngine], data: Data | None, progress: Progress) -> Trained[SomeEngine]:
    dataset, location = scoring_data(opened, data, progress), opened.engine.config.data.location
    log.info("Scoring '%s'%s", dataset.splits["val"].name, f" of {location}" * (data is None))
    return Trained(RunFolder.of(opened.weights), opened.engine, dataset)


def scoring_data(opened: Opened[AnyEngine], data: Data | None, progress: Progress) -> Dataset:
    """`data`, if given, stands in for `data.root`."""
    (weights, info, _), config = opened, opened.engine.config
    if data is None and config.data.root is None and is_onnx(weights):
        raise UserError(f"{weights} does not say where its data is. Set data.root=PATH.")
    if data is None and config.data.root is None and info.step:
        raise UserError(
            f"{weights} was trained on data from Python. Pass data= again, or set data.root=PATH."
        )
    if data is None:
        dataset = load_for_run(weights, info, config, progress)
    else:
        history = history_of(weights, info, None, progress)
        given = for_scoring(data, dict(zip(info.classes, info.category_ids, strict=True)), config, progress)
        held_out = info.held_out if given.splits["val"].name == "train" else {}
        dataset = gate_scoring(given, history, held_out, config.eval.allow_training_images, progress)

    records = dataset.splits["val"].records
    if deep := next((each.path for each in records if each.bit_depth > 8 and each.path), None):
        as_pixels(deep, config.input)  # which refuses an image on another scale than the model's
    present = {dataset.classes[label] for record in records for label in record.objects.labels.tolist()}
    if unknown := sorted(present - set(info.classes)):
        if len(unknown) == len(present):
            raise UserError(
                f"The model knows none of the classes in "
                f"{config.data.location if data is None else 'data='}. "
                f"It has {', '.join(info.classes)}; the data has {', '.join(unknown)}."
            )
        log.warning("The model does not know these classes, which will score 0: %s", ", ".join(unknown))
    return dataset


def load_for_run(
    weights: Path, info: WeightsInfo, config: Config, progress: Progress, open_images: bool = True
) -> Dataset:
    """The images of `config.data` on which these weights may be scored."""
    load = partial(
        load_for_scoring,
        progress=progress,
        open_images=open_images,
        classes=info.classes,
        held_out=info.held_out,
        history=history_of(weights, info, config.data, progress),
        trained_with=info.config.data,
    )
    try:
        return load(config)
    except NoSuchSplit:
        if config.data.root == info.config.data.root or config.data.val != info.config.data.val:
            raise
    # The run's split names belong to its own dataset, and this is another.
    return load(override_config(config, ["data.train=null", "data.val=null"]))
