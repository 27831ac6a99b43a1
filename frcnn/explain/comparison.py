"""Comparing two runs on the same images: their settings, their AP, and the objects that only one finds."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import Config, flatten
from frcnn.data.records import Dataset, ImageId, Record
from frcnn.data.splits.leaks import unseen_part
from frcnn.evaluation.bootstrap import LEVEL, Scored, noise
from frcnn.explain.advice import ExplainedModel
from frcnn.explain.errors import Judged, judge_split, overall_threshold
from frcnn.inference.engine import Engine, detect_records, detection_limit
from frcnn.inference.opening import Opened, open_weights
from frcnn.models.parts import Parts
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.file import read_weights
from frcnn.weights.history import find_history

SHARED = ("device", "precision", "eval.", "data.workers")  # these overrides also apply to the other run


class Comparison(NamedTuple):
    """The differences between the explained run and another run."""

    figures: dict[str, Any]  # in the form of `explain --json`
    changed: dict[str, list[tuple[Record, int]]]  # under "gained" and "lost": records and object indices


class OtherRun(NamedTuple):
    """The run that `--against` names."""

    opened: Opened[Engine]
    unseen: set[ImageId]  # the scored images that this run did not train on


def open_other(weights: Path, subject: ExplainedModel, dataset: Dataset, progress: Progress) -> OtherRun:
    """Open the run to compare with, and find the scored images that it did not train on."""
    config, shared = subject.engine.config, [word for word in subject.overrides if word.startswith(SHARED)]
    saved = read_weights(weights)[0].parts
    own = {key: getattr(subject.parts, key, None) for key in saved}
    opened = open_weights(weights, shared, Parts(**own))
    if not set(opened.info.classes) & set(dataset.classes):
        raise UserError(
            f"--against: {weights} knows none of the classes {', '.join(dataset.classes)}. "
            "Give a run that was trained on at least one of them."
        )
    allowed = config.eval.allow_training_images or bool(dataset.splits["val"].trained_on)
    history = find_history(opened.info, config.data, progress)
    try:
        records = unseen_part(dataset.splits["val"], history, allowed, progress).records
    except UserError as error:
        raise UserError(f"--against {weights}: {error}") from error
    return OtherRun(opened, {record.id for record in records})


def compare(
    other: Opened[Engine],
    records: Sequence[Record],
    results: Sequence[Instances],
    classes: Sequence[str],
    config: Config,
    progress: Progress,
) -> Comparison:
    """Run `other` on the records, and compare it with the explained run's `results` and `config`.

    An object counts as found by a run if its detection reaches that run's own best threshold.
    """
    its_config = other.engine.config
    labels = np.array([classes.index(name) if name in classes else -1 for name in other.info.classes])
    with_its_pixel_range = [
        each if each.bit_depth == 8 else replace(each, pixel_range=its_config.input.fixed_range)
        for each in records
    ]
    its_results = [
        result.replace(labels=labels[result.labels])[labels[result.labels] >= 0]
        for result in detect_records(other.engine, with_its_pixel_range, progress)
    ]
    ours = Scored(records, results, len(classes), detection_limit(records, config))
    theirs = Scored(records, its_results, len(classes), detection_limit(records, its_config))
    present = np.flatnonzero(~np.isnan(ours.by_class)).tolist()

    def difference(ap: float, other_ap: float, chance: float) -> dict[str, Any]:
        return {
            "ap": float(ap) if isfinite(ap) else None,
            "other_ap": float(other_ap) if isfinite(other_ap) else None,
            "noise": chance if isfinite(chance) else None,
            "exceeds_noise": bool(abs(ap - other_ap) > chance),
        }

    found, it_found = _found(judge_split(records, results)), _found(judge_split(records, its_results))
    objects = [(record, position) for record in records for position in range(len(record.objects.boxes))]
    changed = {
        name: [objects[i] for i in np.flatnonzero(mask)]
        for name, mask in (("gained", found & ~it_found), ("lost", it_found & ~found))
    }
    settings, its_settings = (flatten(each.model_dump(mode="json")) for each in (config, its_config))
    figures = {
        "run": str(other.weights),
        "images": len(records),
        **difference(ours.ap, theirs.ap, noise(ours, theirs)),
        "per_class": {
            classes[label]: difference(
                ours.by_class[label],
                theirs.by_class[label],
                noise(ours, theirs, LEVEL / 2 / len(present), label),
            )
            for label in present
        },
        "settings": {
            key: [settings.get(key), its_settings.get(key)]
            for key in settings | its_settings
            if settings.get(key) != its_settings.get(key)
        },
        **{name: [_row(*each, classes) for each in own] for name, own in changed.items()},
    }
    return Comparison(figures, changed)


def _found(judged: Judged) -> np.ndarray:
    """Return a mask of the objects that are found at the best threshold."""
    threshold = overall_threshold(judged)
    return judged.gt_scores >= (threshold.score if threshold else 0)


def _row(record: Record, position: int, classes: Sequence[str]) -> dict[str, Any]:
    box, label = record.objects.boxes[position], record.objects.labels[position]
    return {"file": record.path or str(record.id), "class": classes[label], "box": box.tolist()}
