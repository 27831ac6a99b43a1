"""A caller's `Data` as a `Dataset`, and the reverse."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from frcnn.config import Config, override_config
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.problems import Problem
from frcnn.data.records import Dataset, Record, Split
from frcnn.data.sample_records import RecordSamples, SampleSource, index_sample
from frcnn.data.samples import Data, Sample
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress


def as_data(dataset: Dataset, config: Config) -> Data:
    train, val = (
        RecordSamples(dataset.splits[use].records, config.data.difficult == "train")
        for use in ("train", "val")
    )
    return Data(train, val, list(dataset.classes))


def for_training(data: Data, config: Config, progress: Progress) -> Dataset:
    _check(data)
    if config.data.rename or config.data.drop:
        raise UserError("data.rename and data.drop are for label files. Change the labels of your own data.")
    given = {"train": data.train} | ({} if data.val is None or _has_no_val(data) else {"val": data.val})
    splits = {use: _split(samples, use, data.classes, config, progress) for use, samples in given.items()}
    records = [record for split in splits.values() for record in split.records]
    problems = [
        Problem(f"{use}[{record.id}]", "has a box with no area inside the image", "Left out of training.")
        for use, split in splits.items()
        for record in split.records
        if record.source and not record.objects.usable.all()
    ]
    ranges = {record.pixel_range for record in records if record.pixel_range}  # of samples from a folder
    overrides = tuple(f"input.pixel_range=[{low!r},{high!r}]" for low, high in ranges)
    dataset = Dataset("python", [str(name) for name in data.classes], splits, False, problems, overrides)
    if config.input.pixel_range is None and not overrides:
        fitted = with_pixel_range(dataset, config.input)
        if fitted.overrides:  # the samples are read again, on that scale
            again = for_training(data, override_config(config, fitted.overrides), progress)
            return again._replace(problems=fitted.problems, overrides=fitted.overrides)
    return dataset


def for_scoring(data: Data, known: Mapping[str, int], config: Config, progress: Progress) -> Dataset:
    """Classes are matched by name with the `known` ones, a model's, which come first and keep their ids."""
    _check(data)
    use, samples = ("train", data.train) if data.val is None or _has_no_val(data) else ("val", data.val)
    classes = list(dict.fromkeys([*known, *map(str, data.classes)]))
    renumbered = np.array([classes.index(str(name)) for name in data.classes])
    records = [
        replace(record, objects=record.objects.replace(labels=renumbered[record.objects.labels]))
        for record in _split(samples, use, data.classes, config, progress).records
    ]
    if not records:
        raise UserError(f"data.{use} has no samples to score.")
    ids = [*known.values(), *(max(known.values()) + 1 + i for i in range(len(classes) - len(known)))]
    return Dataset("python", classes, {"val": Split(use, records, ids)}, False, [])


def _has_no_val(data: Data) -> bool:
    return isinstance(data.val, list | tuple) and not data.val


def _check(data: Data) -> None:
    if not isinstance(data, Data):
        raise UserError(f"data= takes frcnn.Data(train, val, classes), not a {type(data).__name__}.")
    if (
        isinstance(data.classes, str | Mapping)
        or not hasattr(data.classes, "__len__")
        or not len(data.classes)
    ):
        raise UserError(
            "Data's classes are a list of names, in the order of the labels and with no background."
        )
    if len(set(map(str, data.classes))) < len(data.classes):
        raise UserError("Data's classes hold a name twice. Give each class its own.")


def _split(
    samples: Sequence[Sample], use: str, classes: Sequence[str], config: Config, progress: Progress
) -> Split:
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        raise UserError(f"Data's {use} needs a length and indexing, as a list or a Dataset has.")
    records: list[Record] = []
    if isinstance(samples, RecordSamples):  # which know their crowds and their files
        records = list(samples.records)
        if any((record.objects.labels >= len(classes)).any() for record in records):
            raise UserError(
                f"Data's {use} has labels beyond its {len(classes)} classes. Give all their names."
            )
    for index in range(len(records), len(samples)):
        records.append(index_sample(SampleSource(samples, index, use, len(classes), config.input)))
        progress(f"Reading {use}", index + 1, len(samples))
    return Split(use, records, list(range(1, len(classes) + 1)))
