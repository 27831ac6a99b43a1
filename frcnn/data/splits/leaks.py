"""Keeps copies of training images out of the scored images, and counts look-alikes. See docs/leaks.md."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from frcnn.config import Config
from frcnn.data.problems import Problem, counted
from frcnn.data.records import Dataset, Record, Split
from frcnn.data.splits.checksums import identify, recognise
from frcnn.data.splits.copies import copy_pairs, look_augmented
from frcnn.data.splits.groups import declared_group, find_groups
from frcnn.data.splits.history import History, merged
from frcnn.data.splits.holdout import draw_holdout
from frcnn.data.splits.look_alikes import look_alike_pairs
from frcnn.data.splits.names import source_name
from frcnn.data.splits.signatures import SignedImages, sign
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

WAYS_OUT = (
    "Choose other images with data.val, or set eval.allow_training_images=true to get a score that is "
    "marked as optimistic."
)
NOT_TRAINED = "Left out of training, so that the score is on unseen images."
NOT_SCORED = "Left out of validation, so that the score is on unseen images."
MARKED = "The score is marked as optimistic. For a fair score, add images that are not copies."


class Division(NamedTuple):
    """How a run divided its data, by image id. A resumed run keeps the same division."""

    left_out: Collection[str]  # of training
    held_out: Collection[str] | None  # None if the dataset's own validation split is used
    scored: Collection[str] | None = None  # all the validation images of a run that began under older rules


class DividedData(NamedTuple):
    """A dataset that is ready for training, with what the run must record about it."""

    dataset: Dataset
    history: History  # as it will be once the model has trained on the dataset
    division: Division


def divide_for_training(
    dataset: Dataset,
    config: Config,
    progress: Progress,
    inherited: History,
    division: Division | None = None,
    on_purpose: bool = False,
) -> DividedData:
    """Return the dataset with a "train" and a "val" split that share no picture.

    Args:
        dataset: The splits as they were read. Without a "val" split, a holdout is drawn.
        config: The run's settings.
        progress: Reports the decoding of the images.
        inherited: The history of the weights that the run starts from.
        division: The division of a run that is being resumed, which is kept.
        on_purpose: Whether the user chose the same split for training and validation.
    """
    given, problems, root = dataset.splits, list(dataset.problems), config.data.location
    allowed, resumed = on_purpose or config.eval.allow_training_images, division is not None
    train, val = (
        SignedImages(records, sign(records, progress, problems))
        for records in (given["train"].records, given["val"].records if "val" in given else [])
    )
    copies: dict[int, int] = {}
    if division is None:
        settled = None if "val" not in given else {} if allowed else _copies_to_remove(train, val)
        copies, chosen = settled or {}, _hold_out(train, config, inherited) if settled is None else None
        division = Division(_ids(train, copies), None if chosen is None else _ids(train, chosen))
    pairs = tuple((_name(train.records[i]), _name(val.records[j])) for i, j in sorted(copies.items()))
    for image, twin in pairs:
        cause = "is in both splits" if image == twin else f"is a copy of the validation image {twin}"
        problems.append(Problem(image, cause, NOT_TRAINED))

    is_holdout, val_split, replaced = division.held_out is not None, given.get("val", given["train"]), ""
    if division.held_out is not None:
        if "val" in given:
            replaced = val_split.name
            cause = f"most images of '{replaced}' are also in '{given['train'].name}', or are copies"
            action = "A holdout is scored instead. To keep your split, set eval.allow_training_images=true."
            problems.append(Problem(root, cause, action))
        chosen = _indices(train, division.held_out)
        train, val, val_split = (
            train.without(chosen),
            train.subset(chosen),
            given["train"]._replace(name="holdout"),
        )
    train = train.without(_indices(train, division.left_out))
    val = val.subset(_indices(val, division.scored or ()) or range(len(val.records)))

    if config.data.group:
        problems += _group_problems(train, val, config.data.group)

    history = History(merged(inherited.trained, train.signatures), complete=inherited.complete)
    seen = _seen(val, history)
    if seen and len(seen) == len(val.records) and not allowed:
        cause = f"every image of '{val_split.name}' is a copy of an image that"
        if not resumed and len(_seen(val, inherited)) == len(seen):
            problems.append(
                Problem(root, f"{cause} train.init_from trained on or was selected on", WAYS_OUT, True)
            )
        else:
            problems.append(Problem(root, f"{cause} is trained on", MARKED))
        allowed = True
    dropped = set() if allowed else seen
    problems += [
        Problem(_name(val.records[i]), "is a copy of a training image", NOT_SCORED) for i in sorted(dropped)
    ]

    val_split = _scored_split(val_split, val, history, seen, allowed)
    train_split = given["train"]._replace(records=list(train.records), left_out=len(division.left_out))
    dataset = dataset._replace(
        splits=given | {"train": train_split, "val": val_split},
        held_out=is_holdout,
        problems=problems,
        copies=pairs,
        settings={
            **dataset.settings,
            **({"eval.allow_training_images": True} if val_split.trained_on else {}),
        },
    )
    history = history._replace(
        validation=val.without(dropped).signatures,
        held_out=identify(val_split.records) if is_holdout else {},
        split=train_split.name,
        replaced=replaced,
    )
    return DividedData(dataset, history, division)


def select_for_scoring(dataset: Dataset, history: History, allowed: bool, progress: Progress) -> Dataset:
    """Return the dataset with only the images of "val" that a model with this history may be scored on.

    If "val" has at least half of the images that the run held out, it is the run's own training split, and
    only those images are kept. Copies of training images are left out, unless they are `allowed`.
    """
    split = dataset.splits["val"]
    own = recognise(split.records, history.held_out)
    if len(own) < len(history.held_out) and len(history.validation):  # The files may have been saved again.
        own.update(copy_pairs(sign(split.records, progress), history.validation)[:, 0].tolist())
    if own and 2 * len(own) >= len(history.held_out):
        split = split._replace(name="holdout", records=[split.records[index] for index in sorted(own)])
        dataset = dataset._replace(held_out=True)
    return dataset._replace(splits={"val": unseen_part(split, history, allowed, progress)})


def unseen_part(split: Split, history: History, allowed: bool, progress: Progress) -> Split:
    """Return the split without copies of the model's training images, unless they are `allowed`.

    Raises:
        UserError: No image is left.
    """
    if not len(history.trained):
        return split if history.complete else split._replace(trained_on=None, similar_ids=None)
    images = SignedImages(split.records, sign(split.records, progress))
    seen = _seen(images, history)
    if len(seen) == len(split.records) and not allowed:
        if not history.picked:
            images_text = f"all {counted(len(seen), 'image')} of '{split.name}'"
            raise UserError(f"The model trained on {images_text}, or on copies of them. {WAYS_OUT}")
        allowed = True  # A run's best weights can be scored as the run scored them, marked as optimistic.
    return _scored_split(split, images, history, seen, allowed)


def look_alike_note(similar: int, images: int) -> str:
    """Return the message that says how many of the validation images look like a training image."""
    return (
        f"Validation images that look like a training image: {similar} of {images}. "
        "They are kept, and the score is also given without them."
    )


def _seen(images: SignedImages, history: History) -> set[int]:
    return set(copy_pairs(images.signatures, history.trained)[:, 0].tolist())


def _scored_split(
    split: Split, images: SignedImages, history: History, seen: set[int], allowed: bool
) -> Split:
    """Return the split with the images to score, and with the counts that `metrics.json` reports."""
    kept, trained_on = (images, len(seen)) if allowed else (images.without(seen), 0)
    alike = set(look_alike_pairs(kept.signatures, history.trained)[:, 0].tolist()) | (
        seen if allowed else set()
    )
    return split._replace(
        records=list(kept.records),
        trained_on=trained_on if trained_on or history.complete else None,
        left_out=len(seen) - trained_on,
        similar_ids=frozenset(kept.records[i].id for i in alike) if alike or history.complete else None,
    )


def _copies_to_remove(train: SignedImages, val: SignedImages) -> dict[int, int] | None:
    """Map each training image that must be left out to its copy in `val`, by their indices.

    The result is empty if there are no copies, or if they should be left out of `val` instead. It is None if
    neither split can lose the copies, so that a holdout must replace `val`.
    """
    copies = _copies(train, val)
    if not copies or _training_can_spare(train, val, copies):
        return copies
    unseen = val.without(copy_pairs(val.signatures, train.signatures)[:, 0].tolist())
    if len(train.records) == 1 or (
        2 * len(unseen.records) >= len(val.records) and not _copies(train, unseen)
    ):
        return {}  # The copies are left out of validation instead.
    return None


def _copies(train: SignedImages, val: SignedImages) -> dict[int, int]:
    """Map each training image to a validation image that is a copy of it, by their pixels or their names."""
    copies = {own: twin for twin, own in copy_pairs(val.signatures, train.signatures).tolist()}
    # Separate uploads can have the same names, so the pictures must support what the names say.
    named = _same_key(train, val, source_name)
    if named and look_augmented(train.signatures[list(named)], val.signatures[list(named.values())]):
        copies |= named
    return copies | _same_key(train, val, lambda record: record.path)


def _same_key(train: SignedImages, val: SignedImages, key: Callable[[Record], object]) -> dict[int, int]:
    """Map each training image to a validation image with the same `key`. An empty key matches nothing."""
    known = {key(record): index for index, record in enumerate(val.records) if key(record)}
    return {index: known[key(each)] for index, each in enumerate(train.records) if key(each) in known}


def _group_problems(train: SignedImages, val: SignedImages, pattern: str) -> list[Problem]:
    """Report the images that `data.group` does not match, and its groups that are in both splits."""
    key = partial(declared_group, pattern=pattern)
    unmatched = [
        Problem(_name(record), "does not match data.group", "It belongs to no group. Check the pattern.")
        for record in (*train.records, *val.records)
        if not key(record)
    ]
    action = "Your split was kept, so the score may be optimistic. data.val=holdout keeps groups apart."
    return unmatched + [
        Problem(_name(val.records[index]), "has the same data.group as a training image", action)
        for index in _same_key(val, train, key)
    ]


def _training_can_spare(train: SignedImages, val: SignedImages, copies: Collection[int]) -> bool:
    """Return whether the `copies` can be removed from training.

    Training must keep at least half of its images, and every class that is in at least two of them. Files
    that the validation split lists too are not counted.
    """
    val_files = {record.path for record in val.records if record.path}
    own, kept = [each for each in train.records if each.path not in val_files], train.without(copies).records
    before = Counter(label for record in own for label in set(record.objects.labels.tolist()))
    after = {label for record in kept for label in record.objects.labels.tolist()}
    return 2 * len(kept) >= max(1, len(own)) and all(label in after or before[label] < 2 for label in before)


def _hold_out(images: SignedImages, config: Config, inherited: History) -> list[int]:
    """Return the indices of the images to hold out.

    When fine-tuning, the earlier run's holdout is held out again, and its training images are avoided.
    """
    if len(images.records) < 2:
        return []
    groups = find_groups(images, config.data.group)
    if config.data.group and len(groups.inseparable) == 1:
        raise UserError(
            f"data.group: '{config.data.group}' puts all images in one group, so none can be held out. "
            "Make it match the part of the path that differs between groups."
        )
    earlier = set(copy_pairs(images.signatures, inherited.validation)[:, 0].tolist())
    required = earlier if inherited.held_out and 2 * len(earlier) <= len(images.records) else set()
    excluded = _seen(images, inherited)
    return draw_holdout(images.records, groups, config.data.holdout, config.seed, excluded, required)


def _ids(images: SignedImages, indices: Collection[int]) -> list[str]:
    return [str(images.records[index].id) for index in sorted(indices)]


def _indices(images: SignedImages, ids: Collection[str]) -> list[int]:
    wanted = set(ids)
    return [index for index, record in enumerate(images.records) if str(record.id) in wanted]


def _name(record: Record) -> str:
    return record.path or str(record.id)
