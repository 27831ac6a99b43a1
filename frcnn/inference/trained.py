"""Opens a trained model together with the data to score it on."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple

from frcnn.config import Config, with_settings
from frcnn.data.dataset import load_for_scoring
from frcnn.data.images.pictures import as_pixels
from frcnn.data.own_data import for_scoring
from frcnn.data.records import Dataset
from frcnn.data.samples import Data
from frcnn.data.splits.leaks import select_for_scoring
from frcnn.data.splits.selection import NoSuchSplit
from frcnn.inference.engine import AnyEngine, Engine
from frcnn.inference.opening import Opened, SomeEngine, open_weights
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.history import find_history
from frcnn.weights.metadata import WeightsInfo
from frcnn.weights.run_folder import RunFolder

log = logging.getLogger(__name__)


class Trained(NamedTuple, Generic[SomeEngine]):
    """A model that is ready to run, with the data to score it on."""

    run: RunFolder
    engine: SomeEngine
    dataset: Dataset  # The model's classes come first in the dataset's.


def open_run(
    path: Path | None,
    overrides: Sequence[str],
    progress: Progress,
    data: Data | None = None,
    parts: Parts | None = None,
) -> Trained[Engine]:
    """Open a run folder or a weights file, and read the data to score it on."""
    return with_data(open_weights(path, overrides, parts), data, progress)


def with_data(opened: Opened[SomeEngine], data: Data | None, progress: Progress) -> Trained[SomeEngine]:
    """Return an opened model with the data to score it on."""
    dataset, location = scoring_data(opened, data, progress), opened.engine.config.data.location
    log.info("Scoring '%s'%s", dataset.splits["val"].name, f" of {location}" * (data is None))
    return Trained(RunFolder.of(opened.weights), opened.engine, dataset)


def scoring_data(opened: Opened[AnyEngine], data: Data | None, progress: Progress) -> Dataset:
    """Return the images to score a model on. They come from `data` if it is given, or else `data.root`."""
    weights, info, config = opened.weights, opened.info, opened.engine.config
    if data is None:
        dataset = load_for_run(weights, info, config, progress)
    else:
        history = find_history(info, progress=progress)
        given = for_scoring(data, dict(zip(info.classes, info.category_ids, strict=True)), config, progress)
        if given.splits["val"].name != "train":
            history = history._replace(held_out={})
        dataset = select_for_scoring(given, history, config.eval.allow_training_images, progress)

    records = dataset.splits["val"].records
    if deep := next((each.path for each in records if each.bit_depth > 8 and each.path), None):
        as_pixels(deep, config.input)  # This raises if the image's values are far from the model's range.
    present = {dataset.classes[label] for record in records for label in record.objects.labels.tolist()}
    if unknown := sorted(present - set(info.classes)):
        if len(unknown) == len(present):
            raise UserError(
                f"The model knows none of the classes in "
                f"{config.data.location if data is None else 'data='}. "
                f"The model has {', '.join(info.classes)}, and the data has {', '.join(unknown)}. "
                "If they are the same things, set data.rename."
            )
        log.warning("The model does not know these classes, which will score 0: %s", ", ".join(unknown))
    return dataset


def load_for_run(
    weights: Path, info: WeightsInfo, config: Config, progress: Progress, open_images: bool = True
) -> Dataset:
    """Return the images of `config.data` on which these weights may be scored."""
    if config.data.root is None and info.history_file is None:
        raise UserError(
            f"{weights} does not say where its data is: only its run folder records that. Set data.root=PATH."
        )
    if config.data.root is None:
        raise UserError(
            f"{weights} was trained on data from Python. Pass data= again, or set data.root=PATH."
        )
    load = partial(
        load_for_scoring,
        progress=progress,
        open_images=open_images,
        classes=info.classes,
        history=find_history(info, config.data, progress),
        trained_with=info.config.data,
    )
    try:
        return load(config)
    except NoSuchSplit:
        if config.data.root == info.config.data.root or config.data.val != info.config.data.val:
            raise
    # This is another dataset than the run's own, so the run's split names do not apply.
    return load(with_settings(config, {"data.train": None, "data.val": None}))
