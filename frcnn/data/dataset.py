"""Loads the dataset at `data.root` for each of its uses: training, checking and scoring."""

from collections.abc import Sequence

from frcnn.config import Config, with_settings
from frcnn.config.data import DataSection
from frcnn.data.discovery.find_format import find_format
from frcnn.data.discovery.folder import Folder
from frcnn.data.discovery.roles import role
from frcnn.data.formats.entries import ImageEntry, SplitSource
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.labels.ambiguities import ambiguities, unused_images
from frcnn.data.labels.reading import open_folder, read_splits
from frcnn.data.labels.repairs import make_record
from frcnn.data.labels.shapes import keeps_shapes
from frcnn.data.problems import Problem, counted, full_list
from frcnn.data.records import Dataset, Split
from frcnn.data.splits.history import UNKNOWN, UNTRAINED, History
from frcnn.data.splits.leaks import DividedData, Division, divide_for_training, select_for_scoring
from frcnn.data.splits.selection import choose_splits
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent


def load_for_training(config: Config, progress: Progress = silent, inherited: History = UNTRAINED) -> Dataset:
    """Return the splits "train" and "val", or raise a `UserError` that lists every fatal problem.

    `inherited` is the history of the weights in `train.init_from`.
    """
    return load_and_divide(config, progress, inherited).dataset


def load_and_divide(
    config: Config,
    progress: Progress,
    inherited: History,
    division: Division | None = None,
    given: Dataset | None = None,
) -> DividedData:
    """Return the training data with its history and division. A `given` dataset replaces `data.root`."""
    if given is None:
        data = _read_train_and_val(config, progress, inherited, division, audit=False)
    else:
        data = _with_refusals(divide_for_training(given, config, progress, inherited, division), config.data)
    _without_fatal_problems(data.dataset)
    return data


def load_for_audit(config: Config, progress: Progress = silent, inherited: History = UNTRAINED) -> Dataset:
    """Return every split, unused ones too. Faults that would stop a training are listed, and not raised."""
    return _read_train_and_val(config, progress, inherited, None, audit=True).dataset


def read_training_split(config: Config, classes: Sequence[str], progress: Progress) -> Split:
    """Return the readable images of the training split, before any is held out or left out."""
    return _read(config, progress, audit=False, classes=classes)[0].splits["train"]


def load_annotations(config: Config, progress: Progress = silent) -> Dataset:
    """Return the whole training split. An image is opened only if its labels do not give its size."""
    folder, format_name, sources = _open(config)
    chosen = {"train": choose_splits(folder, sources, config.data, need_train=True).train}
    dataset = _without_fatal_problems(read_splits(folder, format_name, chosen, config, progress, False, ()))
    if cause := _nothing_to_learn(dataset, config.data):
        raise UserError(f"{config.data.location}: {cause}. Add labelled images.")
    return dataset


def load_for_scoring(
    config: Config,
    progress: Progress = silent,
    *,
    open_images: bool = True,
    classes: Sequence[str] = (),
    history: History = UNKNOWN,
    trained_with: DataSection | None = None,
) -> Dataset:
    """Return a dataset with only the split "val", without copies of the images that a model trained on.

    A dataset that has no validation split is scored on the model's holdout if it has those images, and
    otherwise on all its images.

    Args:
        config: The settings, whose `data` section says what to read.
        progress: Reports the reading.
        open_images: Whether to check every image file. Scoring a results file does not need that.
        classes: The model's classes, which come first in the dataset's.
        history: The images that the model has seen.
        trained_with: The `data` section of the model's run, to tell whether the user chose another split.
    """
    folder, format_name, sources = _open(config)
    choice = choose_splits(folder, sources, config.data, need_train=False)
    newly_named = bool(choice.val and config.data.val) and (
        trained_with is None or config.data.val != trained_with.val
    )

    def load(chosen: list[SplitSource], history: History) -> Dataset:
        dataset = read_splits(folder, format_name, {"val": chosen}, config, progress, open_images, classes)
        val = _without_fatal_problems(dataset).splits["val"]
        if not val.records:
            raise UserError(
                f"The split '{val.name}' of {folder.root} has no images. Choose another with data.val."
            )
        on_purpose = newly_named and (val.name == history.split or role(val.name) in ("train", "trainval"))
        allowed = on_purpose or config.eval.allow_training_images
        return select_for_scoring(dataset, history, allowed, progress)

    if not choice.val:
        return load(choice.train, history)
    if " + ".join(source.name for source in choice.val) == history.replaced and not newly_named:
        dataset = load(choose_splits(folder, sources, config.data, need_train=True).train, history)
        if dataset.held_out:
            return dataset
    return load(choice.val, history._replace(held_out={}))


def _open(config: Config) -> tuple[Folder, str, list[SplitSource]]:
    """Return the dataset's folder, the names of its formats, and its splits."""
    folder = open_folder(config.data, task=config.task)
    folder.reads_shapes = keeps_shapes(config)
    return folder, *find_format(folder, config.data)


def _read_train_and_val(
    config: Config, progress: Progress, inherited: History, division: Division | None, audit: bool
) -> DividedData:
    dataset, folder = _read(config, progress, audit)
    if not audit:
        _without_fatal_problems(dataset)  # Stop now, before the slow decoding of every image.
    names = {use: set(split.name.split(" + ")) for use, split in dataset.splits.items()}
    on_purpose = bool(config.data.val) and names["train"] <= names.get("val", set())
    data = divide_for_training(dataset, config, progress, inherited, division, on_purpose)
    data = _with_refusals(data, config.data)
    # Images that were left out as copies must not be reported as unused.
    splits = {f"{use} as read": split for use, split in dataset.splits.items()} | data.dataset.splits
    found = list(ambiguities(data.dataset._replace(splits=splits), folder))
    return data._replace(dataset=data.dataset._replace(problems=data.dataset.problems + found))


def _read(
    config: Config, progress: Progress, audit: bool, classes: Sequence[str] = ()
) -> tuple[Dataset, Folder]:
    """Return the splits as the labels give them, and their folder. An audit adds the unused splits."""
    folder, format_name, sources = _open(config)
    choice = choose_splits(folder, sources, config.data, need_train=True)
    has_images = bool(folder.images) or format_name in ("yolo", "labelme")  # These can keep images elsewhere.
    no_images = Problem(
        folder.root, "holds annotations but no images", "Put the images in that folder.", fatal=True
    )
    if not has_images and not audit:  # An audit goes on, to count the labels.
        raise _refusal([no_images])
    chosen = {"train": choice.train} | ({"val": choice.val} if choice.val else {})
    if audit:
        chosen |= {
            source.name + " (unused)" * (source.name in ("train", "val")): [source]
            for source in choice.unused
        }
    dataset = read_splits(folder, format_name, chosen, config, progress, has_images, classes)
    if not has_images:
        dataset.problems.append(no_images)
    if config.data.on_unlabelled == "background" and not (choice.unused or config.data.train):
        _add_negatives(dataset, folder, config)
        dataset = with_pixel_range(dataset, with_settings(config, dataset.settings).input)
    return dataset, folder


def _with_refusals(data: DividedData, config: DataSection) -> DividedData:
    """Add a fatal problem if there is nothing to learn or to score, and no other problem is fatal."""
    dataset = data.dataset
    val = dataset.splits["val"]
    if any(problem.fatal for problem in dataset.problems):
        return data
    if cause := _nothing_to_learn(dataset, config):
        fix = "Add labelled images."
    elif val.records:
        return data
    elif dataset.held_out:
        cause, fix = "One image cannot be used for both training and validation", "Add images."
    else:
        cause, fix = (
            f"the validation split '{val.name}' has no images",
            "Add images to it, or choose another split with data.val.",
        )
    problem = Problem(config.location, cause, fix, fatal=True)
    return data._replace(dataset=dataset._replace(problems=[*dataset.problems, problem]))


def _add_negatives(dataset: Dataset, folder: Folder, config: Config) -> None:
    """Add the images that no label file mentions, as background, to the split that their path suggests."""
    for path in unused_images(dataset, folder):
        entry = ImageEntry(folder.relative(path), path, path, None, None)
        if record := make_record(entry, {}, config, True, dataset.problems):
            use = "val" if folder.role_of(path) in ("val", "test") and "val" in dataset.splits else "train"
            dataset.splits[use].records.append(record)


def _nothing_to_learn(dataset: Dataset, config: DataSection) -> str | None:
    """Return the cause if the training split has no object to learn from."""
    train = dataset.splits["train"]
    if any(record.learnt(config.difficult == "train").any() for record in train.records):
        return None
    return f"the training split '{train.name}' has no objects, only background images or ignored regions"


def _without_fatal_problems(dataset: Dataset) -> Dataset:
    if fatal := [problem for problem in dataset.problems if problem.fatal]:
        raise _refusal(fatal)
    return dataset


def _refusal(fatal: Sequence[Problem]) -> UserError:
    return UserError(
        f"The dataset has {counted(len(fatal), 'problem')} to fix first:\n"
        f"{full_list(fatal, examples=30)}\n`frcnn check CONFIG --json FILE` lists every one."
    )
