"""Comparing two runs on the same images: their settings, their AP, and the objects that only one finds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import Config, flatten
from frcnn.data.records import Dataset, ImageId, Record
from frcnn.data.splits.leaks import unseen_part
from frcnn.evaluation.bootstrap import Scored, noise
from frcnn.evaluation.metrics import ap_name
from frcnn.evaluation.overlap import task_of
from frcnn.evaluation.thresholds import best_threshold
from frcnn.explain.errors import judge_split
from frcnn.explain.explanation import object_row
from frcnn.explain.subject import ExplainedModel
from frcnn.inference.engine import Engine, detect_records, detection_limit
from frcnn.inference.opening import Opened, open_weights
from frcnn.models.parts import Parts
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.file import read_weights
from frcnn.weights.history import find_history
from frcnn.weights.run_folder import RunFolder

SHARED = ("device", "precision", "eval.", "data.workers")  # these overrides also apply to the other run


class Side(NamedTuple):
    """One run's part in a comparison."""

    results: dict[ImageId, Instances]
    threshold: float  # the run's own best score threshold


class Comparison(NamedTuple):
    """The differences between the explained run and another run."""

    figures: dict[str, Any]  # in the form of `explain --json`
    changed: dict[str, list[tuple[Record, int]]]  # under "gained" and "lost": records and object indices
    ours: Side
    theirs: Side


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
    other: OtherRun,
    records: Sequence[Record],
    results: Sequence[Instances],
    report: Mapping[str, Any],
    config: Config,
    progress: Progress,
) -> Comparison:
    """Run the other model, and compare it with the explained run's `results`, `report` and `config`.

    Only the records that the other run did not train on are used. Runs of different tasks are compared by
    their upright boxes.
    """
    classes, its_config = report["classes"], other.opened.engine.config
    shared = [record for record in records if record.id in other.unseen]
    its_results, metric = _detect(other.opened, shared, classes, progress), ap_name(report["metrics"])
    if task_of(results) != task_of(its_results):
        results, its_results, metric = _upright(results), _upright(its_results), "AP"
    ours, found = _side(records, results, len(classes))
    theirs, it_found = _side(shared, its_results, len(classes))
    changed = {
        name: [
            (each, int(position)) for each in shared for position in np.flatnonzero(a[each.id] & ~b[each.id])
        ]
        for name, a, b in (("gained", found, it_found), ("lost", it_found, found))
    }

    scored, its_scored = (
        Scored(shared, [side.results[each.id] for each in shared], len(classes), detection_limit(shared, own))
        for side, own in ((ours, config), (theirs, its_config))
    )
    settings, its_settings = (flatten(each.model_dump(mode="json")) for each in (config, its_config))
    figures = {
        "run": str(other.opened.weights),
        "name": _name(other.opened.weights),
        "images": len(shared),
        "metric": metric,
        **_difference(scored.ap, its_scored.ap, noise(scored, its_scored)),
        "per_class": {
            classes[label]: _difference(
                scored.by_class[label], its_scored.by_class[label], noise(scored, its_scored, label=label)
            )
            for label in np.flatnonzero(~np.isnan(scored.by_class)).tolist()
        },
        "settings": {
            key: [settings.get(key), its_settings.get(key)]
            for key in settings | its_settings
            if settings.get(key) != its_settings.get(key)
        },
        "threshold": ours.threshold,
        "other_threshold": theirs.threshold,
        **{name: [object_row(*each, classes) for each in own] for name, own in changed.items()},
    }
    return Comparison(figures, changed, ours, theirs)


def _detect(
    other: Opened[Engine], records: Sequence[Record], classes: Sequence[str], progress: Progress
) -> list[Instances]:
    """Return the other run's detections with labels that index `classes`. Its other classes are dropped."""
    labels = np.array([classes.index(name) if name in classes else -1 for name in other.info.classes])
    pixel_range = other.engine.config.input.fixed_range
    as_it_reads = [
        each if each.bit_depth == 8 else replace(each, pixel_range=pixel_range) for each in records
    ]
    return [
        result.replace(labels=labels[result.labels])[labels[result.labels] >= 0]
        for result in detect_records(other.engine, as_it_reads, progress)
    ]


def _upright(results: Sequence[Instances]) -> list[Instances]:
    return [each.replace(shapes=None, corners=None) for each in results]


def _side(
    records: Sequence[Record], results: Sequence[Instances], num_classes: int
) -> tuple[Side, dict[ImageId, np.ndarray]]:
    """Return a run's side, and for each image a mask of the objects that it finds at its best threshold."""
    judged, ids = judge_split(records, results), [record.id for record in records]
    best = best_threshold(judged.outcomes(num_classes))
    side = Side(dict(zip(ids, results, strict=True)), best.score if best else 0)
    found = np.split(
        judged.gt_scores >= side.threshold, np.cumsum([len(each.objects) for each in records[:-1]], dtype=int)
    )
    return side, dict(zip(ids, found, strict=True))


def _difference(ap: float, other_ap: float, chance: float) -> dict[str, Any]:
    """Return the keys that compare two APs. `chance` is half the width of the difference's 95% interval."""
    figures = {"ap": ap, "other_ap": other_ap, "difference": ap - other_ap, "noise": chance}
    return {key: float(value) if isfinite(value) else None for key, value in figures.items()} | {
        "interval": [float(ap - other_ap + side) for side in (-chance, chance)] if isfinite(chance) else None,
        "exceeds_noise": bool(abs(ap - other_ap) > chance),
    }


def _name(weights: Path) -> str:
    """Return the name of the run's folder, with the name of the weights unless they are the final ones."""
    run = RunFolder.of(weights.resolve())
    return run.path.name if weights.name == run.weights.name else f"{run.path.name}/{weights.name}"
