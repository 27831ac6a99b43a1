"""From `data.root` to a `Dataset`."""

from collections.abc import Sequence

from frcnn.config import Config
from frcnn.config.data import Data
from frcnn.data.ambiguities import ambiguities, unused_images
from frcnn.data.folder import Folder
from frcnn.data.formats.entries import Entry
from frcnn.data.holdout import HeldOut, divide, draw_holdout, recognise
from frcnn.data.loading import open_folder, read_splits
from frcnn.data.problems import Problem, summarise
from frcnn.data.records import Dataset
from frcnn.data.repairs import make_record
from frcnn.data.splits import choose_splits, find_format
from frcnn.errors import UserError
from frcnn.progress import Progress, silent


def load_for_training(config: Config, progress: Progress = silent) -> Dataset:
    """The splits "train" and "val". Raises with every fatal problem at once."""
    dataset = _without_fatal_problems(_read_train_and_val(config, progress, audit=False))
    if cause := _nothing_to_learn(dataset, config.data):
        raise UserError(f"{config.data.root}: {cause}. Add labelled images.")
    if not dataset.splits["val"].records:
        raise UserError(
            f"The validation split '{dataset.splits['val'].name}' of {config.data.root} has no images. "
            "Add some, or name another with data.val."
        )
    return dataset


def load_for_audit(config: Config, progress: Progress = silent) -> Dataset:
    """Every split that adds images, with fatal problems listed and not raised."""
    dataset = _read_train_and_val(config, progress, audit=True)
    causes = [_nothing_to_learn(dataset, config.data)]
    if any(record.path is None for record in dataset.splits["train"].records):
        causes.append("holds annotations but no images")
    notes = [
        Problem(str(config.data.root), cause, "Training on it will be refused.") for cause in causes if cause
    ]
    return dataset._replace(problems=dataset.problems + notes)


def load_annotations(config: Config, progress: Progress = silent) -> Dataset:
    """The split "train" alone, with nothing held out. An image is opened only where its size is unknown."""
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
    chosen = {"train": choose_splits(folder, sources, config.data, need_train=True).train}
    dataset = _without_fatal_problems(read_splits(folder, format_name, chosen, config, progress, False, ()))
    if cause := _nothing_to_learn(dataset, config.data):
        raise UserError(f"{config.data.root}: {cause}. Add labelled images.")
    return dataset


def load_for_scoring(
    config: Config,
    progress: Progress = silent,
    *,
    open_images: bool = True,
    classes: Sequence[str] = (),
    held_out: HeldOut | None = None,
) -> Dataset:
    """The split "val" alone. Class indices start with `classes`, which are a model's.

    A dataset without a validation split is scored on the images `held_out` by a run, or else whole.
    """
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
    choice = choose_splits(folder, sources, config.data, need_train=False)
    chosen = {"val": choice.val or choice.train}
    dataset = read_splits(folder, format_name, chosen, config, progress, open_images, classes)
    val = _without_fatal_problems(dataset).splits["val"]
    if not val.records:
        raise UserError(f"The split '{val.name}' of {folder.root} has no images. Name another with data.val.")
    if not choice.val and (ids := recognise(val.records, held_out or {})):
        return dataset._replace(splits={"val": divide(val, ids)["val"]}, held_out=True)
    return dataset


def _read_train_and_val(config: Config, progress: Progress, audit: bool) -> Dataset:
    """An audit adds the unused splits, and accepts a folder without images."""
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
    choice = choose_splits(folder, sources, config.data, need_train=True)
    has_images = bool(folder.images) or format_name == "yolo"  # whose YAML may point elsewhere
    if not has_images and not audit:
        raise UserError(f"{folder.root} holds annotations but no images. Put the images under that folder.")
    chosen = {"train": choice.train} | ({"val": choice.val} if choice.val else {})
    if audit:
        chosen |= {
            source.name + " (unused)" * (source.name in ("train", "val")): [source]
            for source in choice.unused
        }
    dataset = read_splits(folder, format_name, chosen, config, progress, has_images, ())

    train = dataset.splits["train"]
    if config.data.val and not config.data.train:
        # A training split that was found, not named, gives way to a validation split that lies within it.
        inside = {record.path for record in dataset.splits["val"].records if record.path}
        if rest := [record for record in train.records if record.path not in inside]:
            dataset.splits["train"] = train._replace(records=rest)
    if not choice.val and (len(train.records) > 1 or not (audit or any(p.fatal for p in dataset.problems))):
        halves = divide(train, draw_holdout(train.records, config.data.holdout, config.seed))
        dataset = dataset._replace(splits=dataset.splits | halves, held_out=True)
    if config.data.on_unlabelled == "background" and not (choice.unused or config.data.train):
        _add_negatives(dataset, folder, config.data)
    return dataset._replace(problems=dataset.problems + list(ambiguities(dataset, folder)))


def _add_negatives(dataset: Dataset, folder: Folder, config: Data) -> None:
    """Images that no reader claimed, as in a folder of negatives, join the split that their path names."""
    for path in unused_images(dataset, folder):
        entry = Entry(folder.relative(path), path, path, None, None)
        if record := make_record(entry, {}, config, True, dataset.problems):
            use = "val" if folder.role_of(path) in ("val", "test") and "val" in dataset.splits else "train"
            dataset.splits[use].records.append(record)


def _nothing_to_learn(dataset: Dataset, config: Data) -> str | None:
    train = dataset.splits["train"]
    if any(record.learnt(config.difficult == "train").any() for record in train.records):
        return None
    return f"the training split '{train.name}' has no objects, only background images or ignored regions"


def _without_fatal_problems(dataset: Dataset) -> Dataset:
    if fatal := [problem for problem in dataset.problems if problem.fatal]:
        raise UserError(
            f"The dataset has {len(fatal)} problem{'s' * (len(fatal) > 1)} to settle first:\n"
            f"{summarise(fatal, examples=30)}\n`frcnn check CONFIG --json FILE` lists every one."
        )
    return dataset
