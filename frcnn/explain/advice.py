"""Searching for better inference settings, and recommending those that raise AP by more than chance would."""

import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import as_overrides
from frcnn.data.images.decoding import record_pixels
from frcnn.data.records import Record
from frcnn.evaluation.bootstrap import MIN_IMAGES, Scored
from frcnn.explain import trial_settings
from frcnn.explain.commands import Commands
from frcnn.explain.trials import Trial, Trials, best_promising, renamed_task, sample_indices
from frcnn.inference.engine import Engine, detect_image, detect_records
from frcnn.models.faster_rcnn import FasterRCNN

MIN_GAIN = 0.005  # the AP that recommended settings must gain
SAME_TIME = 1.1  # inference times that differ by a smaller factor count as equal
MOST_ADVICE, TIMED_IMAGES = 3, 3
VERDICTS = {
    "recommended": "Recommended.",
    "surpassed": "This helps, but the recommended settings gain more.",
    "too_small": "AP changes too little to matter.",
    "unclear": "The change may be chance.",
    "worse": "This lowers AP.",
}


class Advice(NamedTuple):
    """The result of the search. The lists have the form of the keys of `explain --json` with these names."""

    advice: list[dict[str, Any]]
    trials: list[dict[str, Any]]
    notes: list[str]


def advise(
    trials: Trials, records: Sequence[Record], scored: Scored, lost: Mapping[str, float], commands: Commands
) -> Advice:
    """Try other settings. Recommend the best, and then any that gain less but are clearly faster.

    Args:
        trials: Runs the trials, perhaps on only a sample of the images.
        records: The whole split.
        scored: The whole split's result with the present settings.
        lost: The share of the objects that each funnel step lost.
        commands: Writes the command of each piece of advice.
    """
    if trials.base.images < MIN_IMAGES:
        note = f"No other settings were tried, because that needs at least {MIN_IMAGES} images with objects."
        return Advice([], [], [note])
    _search(trials, lost)
    subject, ranked = trials.subject, sorted(trials.done, key=attrgetter("ap"), reverse=True)
    if is_sample := len(trials.records) < len(records):
        trials.notes.append(
            f"Settings were tried on {len(trials.records)} of the {len(records)} images. "
            "Only the best settings can be recommended, after they are scored on all images."
        )
    advice: list[dict[str, Any]] = []
    for position, trial in enumerate(ranked[:1] if is_sample else ranked):
        if trial.gain < MIN_GAIN or len(advice) == MOST_ADVICE or (advice and advice[-1]["time"] < SAME_TIME):
            break
        if not (is_sample or _is_clear_gain(trial)):
            continue
        engine = subject.engine_with(trial.changes)
        if is_sample or not trial.is_exact:
            results = detect_records(engine, records, renamed_task(trials.progress, "Checking the advice"))
            whole = subject.scored(records, results, engine.config)
            trial = ranked[position] = Trial.compared(trial.changes, whole, scored)
        if _is_clear_gain(trial):
            ratio = _time_ratio(engine, subject.engine, trials.records)
            if not advice or ratio * SAME_TIME < advice[-1]["time"]:
                advice.append(_row(trial) | {"time": ratio, "command": commands.evaluate(trial.changes)})
    return Advice(advice, [_row(each) | {"verdict": _verdict(each, advice)} for each in ranked], trials.notes)


def _search(trials: Trials, lost: Mapping[str, float]) -> None:
    """Try each kind of change alone, and then the promising changes together."""
    subject, config = trials.subject, trials.subject.engine.config
    growing, shrinking = trial_settings.size_ladders(config)
    sizes = [
        trials.run(trial_settings.trained_input(subject.trained)),
        trials.climb(trial_settings.tile_ladder(config, trials.records)),
        trials.climb(growing) or trials.climb(shrinking),
    ]
    in_network = [best_promising(sizes), trials.best_of([trial_settings.looser_filters(config, lost)])]
    if isinstance(subject.engine.model, FasterRCNN) and subject.parts.roi_head is None:
        in_network.append(trials.best_of([trial_settings.with_objectness(config)]))
    has_own_layer = subject.parts.detection_layer is not None
    groups = [] if has_own_layer else trial_settings.detection_choices(config, lost)
    after_network = [trials.best_of(choices) for choices in groups]
    for winners in (after_network, in_network + after_network):
        trials.run({key: value for each in winners if each for key, value in each.changes.items()})


def _is_clear_gain(trial: Trial) -> bool:
    return trial.gain >= MIN_GAIN and trial.gain > trial.noise


def _row(trial: Trial) -> dict[str, Any]:
    return {
        "overrides": as_overrides(trial.changes),
        "ap": trial.ap,
        "gain": trial.gain,
        "noise": trial.noise,
        "interval": [trial.gain - trial.noise, trial.gain + trial.noise],
    }


def _verdict(trial: Trial, advice: Sequence[Mapping[str, Any]]) -> str:
    """Return the key in `VERDICTS` that says why the trial was recommended or not."""
    if any(each["overrides"] == as_overrides(trial.changes) for each in advice):
        return "recommended"
    if trial.gain < -trial.noise:
        return "worse"
    if trial.gain + trial.noise < MIN_GAIN or trial.noise < trial.gain < MIN_GAIN:
        return "too_small"
    return "surpassed" if advice and _is_clear_gain(trial) else "unclear"


def _time_ratio(engine: Engine, usual: Engine, records: Sequence[Record]) -> float:
    """Return the inference time of `engine` divided by that of `usual`.

    Each engine runs each image twice, and only the faster run counts, to leave out warm-up and other load.
    """
    indices = sample_indices(records, engine.config, TIMED_IMAGES)
    seconds = np.full((len(indices), 2), np.inf)
    for row, _, column in np.ndindex(len(indices), 2, 2):
        record = records[indices[row]]
        pixels, start = record_pixels(record), time.perf_counter()
        detect_image((engine, usual)[column], pixels)
        seconds[row, column] = min(seconds[row, column], time.perf_counter() - start)
    return float(seconds[:, 0].sum() / seconds[:, 1].sum())
