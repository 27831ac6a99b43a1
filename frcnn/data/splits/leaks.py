"""The gate that keeps the images that are scored apart from those that were trained on: docs/leaks.md."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from frcnn.config import Config
from frcnn.data.problems import Problem
from frcnn.data.records import Dataset, Record, Split
from frcnn.data.splits.duplicates import Images, groups, matches, source_name
from frcnn.data.splits.history import History
from frcnn.data.splits.holdout import HeldOut, draw_holdout, recognise
from frcnn.data.splits.signatures import NO_SIGNATURES, sign
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

ALLOW = "eval.allow_training_images=true"
WAYS_OUT = f"Name other images with data.val, or set {ALLOW} to get a score that is marked as too high."
NOT_TRAINED = "Left out of training, so that the score is on unseen images."
NOT_SCORED = "Left out of validation, so that the score is on unseen images."
IN_BOTH, COPY_OF = "is in both splits", "is a copy or a neighbouring frame of "
MARKED = "Kept, and the score is marked as too high. For a true score, add images of other scenes."


class Division(NamedTuple):
    """How a run divided its training split, by image id. A resumed run keeps to it."""

    left_out: Collection[str]
    held_out: Collection[str] | None


class Gated(NamedTuple):
    dataset: Dataset
    history: History  # of the weights, once they have trained on it
    division: Division


class _Sides(NamedTuple):
    train: Images
    val: Images
    held_out: bool
    leaks: Mapping[int, Record]  # training images to leave out, each with the validation image it matches


def gate_training(
    dataset: Dataset,
    config: Config,
    progress: Progress,
    inherited: History,
    division: Division | None = None,
    on_purpose: bool = False,
) -> Gated:
    """Holds images out where there is no "val", and takes leaks out. What cannot be settled is a problem."""
    problems, given = list(dataset.problems), dataset.splits
    root, allowed = config.data.location, on_purpose or config.eval.allow_training_images
    train, val = (
        Images(records, sign(records, progress, problems))
        for records in (given["train"].records, given["val"].records if "val" in given else [])
    )
    if division is not None:
        sides = _as_before(train, val, division)
    elif "val" not in given:
        sides = _hold_out(train, config, inherited)
    else:
        sides = _Sides(train, val, False, {}) if allowed else _settle(train, val, config, inherited)
    if sides.held_out and "val" in given:
        cause = f"most of '{given['val'].name}' and '{given['train'].name}' are the same images, or copies"
        problems.append(Problem(root, cause, "A holdout of the training split is scored in its place."))

    kept = sides.train.without(sides.leaks)
    for index, twin in sorted(sides.leaks.items()) if division is None else ():
        image = _name(sides.train.records[index])
        problems.append(
            Problem(image, IN_BOTH if image == _name(twin) else COPY_OF + _name(twin), NOT_TRAINED)
        )
    history = inherited.extended(kept.signatures)
    split = given["train"]._replace(name="holdout") if sides.held_out else given["val"]
    seen = matches(sides.val, history.trained)
    if seen and len(seen) == len(sides.val.records) and not allowed:
        cause = f"every image of '{split.name}' is, or looks the same as, an image that"
        if division is None and len(matches(sides.val, inherited.trained)) == len(seen):
            problems.append(
                Problem(root, f"{cause} train.init_from trained on or was picked by", WAYS_OUT, fatal=True)
            )
        else:
            problems.append(Problem(root, f"{cause} is trained on", MARKED))
        allowed = True
    split = _screened(split, sides.val, seen, history, allowed)
    for index in () if allowed else sorted(seen):
        problems.append(
            Problem(_name(sides.val.records[index]), "matches an image that is trained on", NOT_SCORED)
        )

    splits = {
        "train": given["train"]._replace(records=list(kept.records), left_out=len(sides.leaks)),
        "val": split,
    }
    dataset = dataset._replace(
        splits=given | splits,
        held_out=sides.held_out,
        problems=problems,
        overrides=(*dataset.overrides, *[ALLOW] * bool(split.trained_on)),
    )
    held_out = sides.val if sides.held_out else sides.val.subset([])
    division = Division(
        [str(sides.train.records[index].id) for index in sorted(sides.leaks)],
        [str(record.id) for record in held_out.records] if sides.held_out else None,
    )
    scored = held_out.without(() if allowed else seen).signatures
    replaced = given["val"].name if sides.held_out and "val" in given else ""
    history = history._replace(held_out=scored, split=given["train"].name, replaced=replaced)
    return Gated(dataset, history, division)


def gate_scoring(
    dataset: Dataset, history: History, held_out: HeldOut, allowed: bool, progress: Progress
) -> Dataset:
    """The dataset without the images of "val" that the weights trained on, unless those are `allowed`.

    Where "val" holds most of the images `held_out` by the run, it is the run's own data and is cut to them.
    """
    split = dataset.splits["val"]
    own = recognise(split.records, held_out)
    if len(own) < len(held_out) and len(history.held_out):  # the files have changed
        own |= matches(Images(split.records, sign(split.records, progress)), history.held_out).keys()
    if own and 2 * len(own) >= len(held_out):
        split = split._replace(name="holdout", records=[split.records[index] for index in sorted(own)])
        dataset = dataset._replace(held_out=True)
    images = Images(split.records, sign(split.records, progress) if len(history.trained) else NO_SIGNATURES)
    seen = matches(images, history.trained)
    if len(seen) == len(images.records) and not allowed:
        raise UserError(
            f"The weights trained on all {len(seen)} images of '{split.name}', or on copies. {WAYS_OUT}"
        )
    return dataset._replace(splits={"val": _screened(split, images, seen, history, allowed)})


def shared_images(problems: Iterable[Problem]) -> list[tuple[str, str]]:
    """Each image that was left out of training, with the validation image that it matches."""
    return [
        (each.file, each.file if each.cause == IN_BOTH else each.cause.removeprefix(COPY_OF))
        for each in problems
        if each.action == NOT_TRAINED
    ]


def _screened(split: Split, images: Images, seen: Collection[int], history: History, allowed: bool) -> Split:
    dropped = set() if allowed else set(seen)
    trained_on = len(seen) - len(dropped)
    return split._replace(
        records=[record for index, record in enumerate(images.records) if index not in dropped],
        trained_on=trained_on if trained_on or history.complete else None,
        left_out=len(dropped),
    )


def _settle(train: Images, val: Images, config: Config, inherited: History) -> _Sides:
    """Training gives way to validation, unless that takes most of it, as when a video was split at random."""
    leaks = _leaks(train, val)
    copies = sum(_name(train.records[index]) != _name(twin) for index, twin in leaks.items())
    if not leaks or (max(1, copies) <= len(train.records) - len(leaks) and _keeps_classes(train, val, leaks)):
        return _Sides(train, val, False, leaks)
    unseen = val.without(matches(val, train.signatures))
    if 2 * len(unseen.records) >= len(val.records) and not _leaks(train, unseen):
        return _Sides(train, val, False, {})  # so validation gives way
    sides = _hold_out(train, config, inherited)
    is_clean = sides.val.records and not _leaks(sides.val, sides.train.without(sides.leaks))
    return sides if is_clean else _Sides(train, val, False, {})


def _hold_out(images: Images, config: Config, inherited: History) -> _Sides:
    if len(images.records) < 2:
        return _Sides(images, images.subset([]), True, {})
    seen = set(matches(images, inherited.trained))
    sources = {source_name(images.records[index]) for index in seen} - {None}
    seen |= {index for index, record in enumerate(images.records) if source_name(record) in sources}
    every = groups(images)
    unseen = [kept for group in every if (kept := [index for index in group if index not in seen])]
    chosen = draw_holdout(images.records, unseen or every, config.data.holdout, config.seed)
    train, val = images.without(chosen), images.subset(chosen)
    leaks = _leaks(train, val)
    return _Sides(
        train,
        val,
        True,
        leaks if 2 * len(leaks) <= len(train.records) and _keeps_classes(train, val, leaks) else {},
    )


def _keeps_classes(train: Images, val: Images, leaks: Collection[int]) -> bool:
    """Whether training keeps each class that it had in two images or more, besides validation's own files."""
    scored = {record.path for record in val.records if record.path}
    own = [record for record in train.records if record.path not in scored]
    before = Counter(label for record in own for label in set(record.objects.labels.tolist()))
    kept = {label for record in train.without(leaks).records for label in record.objects.labels.tolist()}
    return all(label in kept or images < 2 for label, images in before.items())


def _as_before(train: Images, val: Images, division: Division) -> _Sides:
    if division.held_out is not None:
        ids = set(division.held_out)
        chosen = [index for index, record in enumerate(train.records) if str(record.id) in ids]
        train, val = train.without(chosen), train.subset(chosen)
    ids = set(division.left_out)
    leaks = {index: record for index, record in enumerate(train.records) if str(record.id) in ids}
    return _Sides(train, val, division.held_out is not None, leaks)


def _leaks(images: Images, others: Images) -> dict[int, Record]:
    """The images that are among `others`, by their pixels, their source's name or their file."""
    leaks = {index: others.records[twin] for index, twin in matches(images, others.signatures).items()}
    # A signature holds only a sample of the boxes, so a pair may match in one direction alone.
    leaks |= {index: others.records[twin] for twin, index in matches(others, images.signatures).items()}
    for key in (source_name, lambda record: record.path):
        known = {key(record): record for record in others.records if key(record)}
        leaks |= {index: known[key(each)] for index, each in enumerate(images.records) if key(each) in known}
    return leaks


def _name(record: Record) -> str:
    return record.path or str(record.id)
