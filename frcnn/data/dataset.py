"""From `data.root` to a `Dataset`."""

from collections.abc import Sequence

from frcnn.config import Config, override_config
from frcnn.config.data import DataSection
from frcnn.data.discovery.find_format import find_format
from frcnn.data.discovery.folder import Folder
from frcnn.data.discovery.roles import role
from frcnn.data.formats.entries import ImageEntry, SplitSource
from frcnn.data.images.pixel_range import with_pixel_range
from frcnn.data.labels.ambiguities import ambiguities, unused_images
from frcnn.data.labels.reading import open_folder, read_splits
from frcnn.data.labels.repairs import make_record
from frcnn.data.problems import Problem, summarise
from frcnn.data.records import Dataset, Split
from frcnn.data.splits.history import UNKNOWN, UNTRAINED, History
from frcnn.data.splits.holdout import HeldOut
from frcnn.data.splits.leaks import Division, Gated, gate_scoring, gate_training
from frcnn.data.splits.selection import choose_splits
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent


def load_for_training(config: Config, progress: Progress = silent, inherited: History = UNTRAINED) -> Dataset:
    """The splits "train" and "val". Raises with every fatal problem at once.

    `inherited` is the history of `train.init_from`.
    """
    return load_gated(config, progress, inherited).dataset


def load_gated(
    config: Config,
    progress: Progress,
    inherited: History,
    division: Division | None = None,
    given: Dataset | None = None,
) -> Gated:
    """`load_for_training`, with what a run records of it. A `given` dataset stands in for `data.root`."""
    if given is None:
        gated = _read_train_and_val(config, progress, inherited, division, audit=False)
    else:
        gated = _with_refusals(gate_training(given, config, progress, inherited, division), config.data)
    _without_fatal_problems(gated.dataset)
    return gated


def load_for_audit(config: Config, progress: Progress = silent, inherited: History = UNTRAINED) -> Dataset:
    """Every split that adds images. What `load_for_training` would raise is listed as fatal problems."""
    return _read_train_and_val(config, progress, inherited, None, audit=True).dataset


def read_training_split(config: Config, classes: Sequence[str], progress: Progress) -> Split:
    """As far as it can be read, and before any image is held out or left out."""
    return _read(config, progress, audit=False, classes=classes)[0].splits["train"]


def load_annotations(config: Config, progress: Progress = silent) -> Dataset:
    """The split "train" alone, with nothing held out. An image is opened only where its size is unknown."""
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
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
    held_out: HeldOut | None = None,
    history: History = UNKNOWN,
    trained_with: DataSection | None = None,
) -> Dataset:
    """The split "val" alone, less the images in `history`. Class indices start with `classes`, a model's.

    A dataset without a validation split is scored on the images `held_out` by a run, or else whole.
    `trained_with` is that run's `data` section.
    """
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
    choice = choose_splits(folder, sources, config.data, need_train=False)
    newly_named = bool(config.data.val) and (trained_with is None or config.data.val != trained_with.val)

    def load(chosen: list[SplitSource], held_out: HeldOut) -> Dataset:
        dataset = read_splits(folder, format_name, {"val": chosen}, config, progress, open_images, classes)
        val = _without_fatal_problems(dataset).splits["val"]
        if not val.records:
            raise UserError(
                f"The split '{val.name}' of {folder.root} has no images. Name another with data.val."
            )
        on_purpose = newly_named and (val.name == history.split or role(val.name) in ("train", "trainval"))
        allowed = on_purpose or config.eval.allow_training_images
        return gate_scoring(dataset, history, held_out, allowed, progress)

    if not choice.val:
        return load(choice.train, held_out or {})
    if " + ".join(source.name for source in choice.val) == history.replaced and not newly_named:
        dataset = load(choose_splits(folder, sources, config.data, need_train=True).train, held_out or {})
        if dataset.held_out:
            return dataset
    return load(choice.val, {})


def _read_train_and_val(
    config: Config, progress: Progress, inherited: History, division: Division | None, audit: bool
) -> Gated:
    dataset, folder = _read(config, progress, audit)
    if not audit:
        _without_fatal_problems(dataset)  # before every image is decoded
    names = {use: set(split.name.split(" + ")) for use, split in dataset.splits.items()}
    on_purpose = bool(config.data.val) and names["train"] <= names["val"]
    gated = gate_training(dataset, config, progress, inherited, division, on_purpose)
    gated = _with_refusals(gated, config.data)
    # Images that the gate took out still count as read.
    splits = {f"{use} as read": split for use, split in dataset.splits.items()} | gated.dataset.splits
    found = list(ambiguities(gated.dataset._replace(splits=splits), folder))
    return gated._replace(dataset=gated.dataset._replace(problems=gated.dataset.problems + found))


def _read(
    config: Config, progress: Progress, audit: bool, classes: Sequence[str] = ()
) -> tuple[Dataset, Folder]:
    """An audit adds the unused splits."""
    folder = open_folder(config.data)
    format_name, sources = find_format(folder, config.data)
    choice = choose_splits(folder, sources, config.data, need_train=True)
    has_images = bool(folder.images) or format_name in ("yolo", "labelme")  # which may have them elsewhere
    no_images = Problem(
        folder.root, "holds annotations but no images", "Put the images under it.", fatal=True
    )
    if not has_images and not audit:  # an audit goes on, to count the labels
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
        _add_negatives(dataset, folder, config.data)
        dataset = with_pixel_range(dataset, override_config(config, dataset.overrides).input)
    return dataset, folder


def _with_refusals(gated: Gated, config: DataSection) -> Gated:
    """Adds a fatal problem if there is nothing to learn or to score, unless others explain that."""
    dataset = gated.dataset
    val = dataset.splits["val"]
    if any(problem.fatal for problem in dataset.problems):
        return gated
    if cause := _nothing_to_learn(dataset, config):
        fix = "Add labelled images."
    elif val.records:
        return gated
    elif dataset.held_out:
        cause, fix = "One image cannot both train and validate", "Add images, or name data.val."
    else:
        cause, fix = (
            f"the validation split '{val.name}' has no images",
            "Add some, or name another with data.val.",
        )
    problem = Problem(config.location, cause, fix, fatal=True)
    return gated._replace(dataset=dataset._replace(problems=[*dataset.problems, problem]))


def _add_negatives(dataset: Dataset, folder: Folder, config: DataSection) -> None:
    """Images that no reader claimed, as in a folder of negatives, join the split that their path names."""
    for path in unused_images(dataset, folder):
        entry = ImageEntry(folder.relative(path), path, path, None, None)
        if record := make_record(entry, {}, config, True, dataset.problems):
            use = "val" if folder.role_of(path) in ("val", "test") and "val" in dataset.splits else "train"
            dataset.splits[use].records.append(record)


def _nothing_to_learn(dataset: Dataset, config: DataSection) -> str | None:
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
        f"The dataset has {len(fatal)} problem{'s' * (len(fatal) > 1)} to settle first:\n"
        f"{summarise(fatal, examples=30)}\n`frcnn check CONFIG --json FILE` lists every one."
    )
