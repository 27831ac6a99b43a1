"""Converting between the public `Data` type and the `Dataset` that training and scoring use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from frcnn.config import Config, with_settings
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.labels.shapes import missing_shapes
from frcnn.data.problems import Problem
from frcnn.data.records import Dataset, Record, Split
from frcnn.data.sample_records import RecordSamples, SampleSource, index_sample
from frcnn.data.samples import Data, Sample
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

OWN_SHAPES = "Give each frcnn.Sample its masks= or corners=, or set task=boxes."


def as_data(dataset: Dataset, config: Config) -> Data:
    """Return a dataset as samples, whose images are decoded when they are indexed."""
    train, val = (
        RecordSamples(dataset.splits[use].records, config.data.difficult == "train", config.task)
        for use in ("train", "val")
    )
    return Data(train, val, list(dataset.classes))


def for_training(data: Data, config: Config, progress: Progress) -> Dataset:
    """Read and check every sample of a caller's data, and return the dataset to train on."""
    _check(data)
    if config.data.rename or config.data.drop or config.data.ignore:
        raise UserError(
            "data.rename, data.drop and data.ignore apply only to label files. "
            "With data=, change the labels in your samples instead."
        )
    given = _given_splits(data)
    splits = {use: _split(samples, use, data.classes, config, progress) for use, samples in given.items()}
    records = [record for split in splits.values() for record in split.records]
    problems = [
        Problem(f"{use}[{record.id}]", "has a box with no area inside the image", "The box was left out.")
        for use, split in splits.items()
        for record in split.records
        if record.source and not record.objects.usable.all()
    ]
    problems += missing_shapes(splits, config.task, "The data", OWN_SHAPES)
    # Samples that `frcnn.dataset` read from a folder already have a pixel range.
    ranges = {record.pixel_range for record in records if record.pixel_range}
    settings = {"input.pixel_range": ranges.pop()} if ranges else {}
    dataset = Dataset("python", [str(name) for name in data.classes], splits, False, problems, settings)
    if config.input.pixel_range is None and not settings:
        fitted = with_pixel_range(dataset, config.input)
        if fitted.settings:  # read the samples again, with the fitted range
            again = for_training(data, with_settings(config, fitted.settings), progress)
            return again._replace(problems=fitted.problems, settings=fitted.settings)
    return dataset


def for_scoring(data: Data, known: Mapping[str, int], config: Config, progress: Progress) -> Dataset:
    """Return a dataset of the caller's validation samples, or of the training samples if there are none.

    `known` maps the model's class names to their category ids. These classes come first and keep their ids.
    """
    _check(data)
    use, samples = _given_splits(data).popitem()
    classes = list(dict.fromkeys([*known, *map(str, data.classes)]))
    renumbered = np.array([classes.index(str(name)) for name in data.classes])
    records = [
        replace(record, objects=record.objects.replace(labels=renumbered[record.objects.labels]))
        for record in _split(samples, use, data.classes, config, progress).records
    ]
    if not records:
        raise UserError(f"data.{use} has no samples to score. Give at least one.")
    ids = [*known.values(), *(max(known.values()) + 1 + i for i in range(len(classes) - len(known)))]
    return Dataset("python", classes, {"val": Split(use, records, ids)}, False, [])


def _given_splits(data: Data) -> dict[str, Sequence[Sample]]:
    """Return the training samples and then, unless there are none, the validation samples."""
    if data.val is None or (isinstance(data.val, list | tuple) and not data.val):
        return {"train": data.train}
    return {"train": data.train, "val": data.val}


def _check(data: Data) -> None:
    if not isinstance(data, Data):
        raise UserError(f"data= takes frcnn.Data(train, val, classes), not a {type(data).__name__}.")
    if (
        isinstance(data.classes, str | Mapping)
        or not hasattr(data.classes, "__len__")
        or not len(data.classes)
    ):
        raise UserError(
            "Data.classes must be a list of names, in the order of the labels and without a background class."
        )
    if len(set(map(str, data.classes))) < len(data.classes):
        raise UserError("Data.classes holds a name twice. Give each class a different name.")


def _split(
    samples: Sequence[Sample], use: str, classes: Sequence[str], config: Config, progress: Progress
) -> Split:
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        raise UserError(f"Data.{use} needs a length and indexing. Give a list or a PyTorch dataset.")
    records: list[Record] = []
    if isinstance(samples, RecordSamples):  # their records keep crowds, drawn shapes and file paths
        if samples.task != config.task != "boxes":
            raise UserError(
                f"Data.{use} was read for task={samples.task}. "
                f'Read it with frcnn.dataset(PATH, "task={config.task}").'
            )
        records = list(samples.records)
        if any((record.objects.labels >= len(classes)).any() for record in records):
            raise UserError(
                f"Data.{use} has more classes than the {len(classes)} in Data.classes. List every class name."
            )
    for index in range(len(records), len(samples)):
        records.append(
            index_sample(SampleSource(samples, index, use, len(classes), config.input, config.task))
        )
        progress(f"Reading {use}", index + 1, len(samples))
    return Split(use, records, list(range(1, len(classes) + 1)))
