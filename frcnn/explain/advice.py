"""Trying other inference settings, and recommending the ones that raise AP by more than chance would."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import Config, as_overrides
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.tiles import tiles
from frcnn.data.records import Record
from frcnn.evaluation.bootstrap import LEVEL, MIN_IMAGES, Scored, noise
from frcnn.explain import trial_settings
from frcnn.explain.replay import Recording
from frcnn.explain.trial_settings import Changes, Ladder
from frcnn.inference.engine import Engine, detect_image, detect_records, detection_limit
from frcnn.inference.memory import within_memory
from frcnn.inference.settings import resolve_config
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.parts import Parts
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.file import load_model

TRIAL_IMAGES, TRIAL_TILES = 200, 2000  # the most images and tiles in one trial
MIN_GAIN = 0.005  # the AP that recommended settings must gain together
MIN_STEP = 0.002  # the AP that each one of those settings must add
MOST_ADVICE, TIMED_IMAGES = 3, 3


class ExplainedModel(NamedTuple):
    """The model that is being explained, with all that is needed to rebuild it with other settings."""

    engine: Engine
    trained: Config  # the config that was saved with the weights
    overrides: Sequence[str]  # the settings that the user gave to `explain`
    parts: Parts
    num_classes: int  # in the dataset, which may have more classes than the model

    def config_with(self, changes: Changes) -> Config:
        """Return the config that `frcnn eval` would run with, given the user's overrides and `changes`."""
        size = self.engine.config.input  # the zoom of its tiles may have been chosen from the data
        tiling = {"input.tile": size.tile, "input.tile_zoom": size.tile_zoom}
        return resolve_config(self.trained, self.overrides, tiling | changes)[0]

    def engine_with(self, changes: Changes) -> Engine:
        """Return an engine with the same weights and the changed settings."""
        model, runtime, config = self.engine.model, self.engine.runtime, self.config_with(changes)
        rebuilt = load_model(model.state_dict(), config, model.num_classes, self.parts)
        return Engine(rebuilt.to(runtime.device), config, runtime)

    def scored(self, records: Sequence[Record], results: Sequence[Instances], config: Config) -> Scored:
        return Scored(records, results, self.num_classes, detection_limit(records, config))


@dataclass(eq=False)
class Trial:
    """The result of one set of changed settings."""

    changes: Changes
    scored: Scored
    recording: Recording
    is_replay: bool = False  # True if the result came from a recording, without running the network


def sample_indices(records: Sequence[Record], config: Config, count: int) -> list[int]:
    """Return the indices of a fixed random sample of up to `count` images, or fewer if they have tiles."""
    order = np.random.default_rng(0).permutation(len(records))[:count]
    cost = np.cumsum([len(tiles(records[i].height, records[i].width, config.input)) for i in order])
    return sorted(order[: max(MIN_IMAGES, (cost <= 2 * count).sum())].tolist())


class AdviceSearch:
    """A greedy search for better settings. It starts from a `recording` that has run and gave `results`."""

    def __init__(
        self, subject: ExplainedModel, recording: Recording, results: Sequence[Instances], progress: Progress
    ) -> None:
        self.subject, self.records, self.progress = subject, recording.records, progress
        self.base = Trial({}, subject.scored(self.records, results, subject.engine.config), recording)
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def run(self, lost: Mapping[str, float]) -> list[Trial]:
        """Return the trials that may be recommended, best first.

        `lost` is the share of the objects that each funnel step lost.
        """
        base, config = self.base, self.subject.engine.config
        sized = [self._climb(base, [trial_settings.trained_input(self.subject.trained)])]
        sized.append(self._climb(base, trial_settings.tile_ladder(config, self.records)))
        for ladder in trial_settings.size_ladders(config):
            if (trial := self._climb(base, ladder)) is not base:
                sized.append(trial)
                break
        best = max(sized, key=_ap)
        limits = [trial_settings.proposal_changes(config, lost)]
        roomier = self._climb(base, limits)
        if best is not base and roomier is not base:
            best = self._climb(best, limits)
        best, single = max(best, roomier, key=_ap), list(self.trials)

        free = self._tune_detection(base, lost)
        top = free if best is base else self._tune_detection(best, lost)
        cheaper = [trial for trial in single if trial is not best and _ap(trial) < _ap(top)]
        offers = [top, free, *sorted(cheaper, key=_ap, reverse=True)]
        return [each for i, each in enumerate(offers) if each.changes and each not in offers[:i]]

    def _climb(self, start: Trial, ladder: Ladder) -> Trial:
        """Try the settings in `ladder` in order until AP falls. Return the best trial, or else `start`."""
        best = start
        for rung in ladder:
            if (trial := self._try(start, rung)) is None:
                break
            if _helps(trial, best):
                best = trial
            elif _ap(trial) < _ap(best) - MIN_STEP:
                break
        return best

    def _tune_detection(self, best: Trial, lost: Mapping[str, float]) -> Trial:
        """Return `best` with the detection layer's settings tuned, one key at a time."""
        model, config, parts = self.subject.engine.model, self.subject.engine.config, self.subject.parts
        if parts.detection_layer is not None or parts.roi_branch is not None:  # a replay cannot run these
            return best
        has_objectness = isinstance(model, FasterRCNN) and parts.roi_head is None
        for choices in trial_settings.detection_choices(config, lost, has_objectness):
            trials = filter(None, (self._try(best, changes, replay=True) for changes in choices))
            if (winner := max(trials, key=_ap, default=None)) and _helps(winner, best):
                best = winner
        return best

    def _try(self, start: Trial, more: Changes, replay: bool = False) -> Trial | None:
        """Try `more` on top of `start`. Return None if nothing changes, or if the trial is too large."""
        now = self.subject.config_with(start.changes)
        if not (new := {key: value for key, value in more.items() if attrgetter(key)(now) != value}):
            return None
        if new.get("input.tile"):  # a tile size on its own would bring a default zoom
            new["input.tile_zoom"] = more["input.tile_zoom"]
        changes, records, recording = start.changes | new, self.records, start.recording
        if earlier := next((trial for trial in self.trials if trial.changes == changes), None):
            return earlier
        config, words = self.subject.config_with(changes), " ".join(as_overrides(changes))
        if replay:
            results = recording.replay(config)
        elif sum(len(tiles(each.height, each.width, config.input)) for each in records) > TRIAL_TILES:
            self.notes.append(f"{words} was not tried, because it makes more than {TRIAL_TILES} tiles.")
            return None
        else:
            try:
                with within_memory(words):
                    recording = Recording(self.subject.engine_with(changes), records)
                    results = detect_records(
                        recording.engine, records, renamed_task(self.progress, f"Trying {words}")
                    )
            except UserError:
                self.notes.append(f"{words} was not tried, because it ran out of memory.")
                return None
        self.trials.append(Trial(changes, self.subject.scored(records, results, config), recording, replay))
        return self.trials[-1]


def advise(
    search: AdviceSearch, records: Sequence[Record], scored: Scored, lost: Mapping[str, float]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Run the search, and return the advice in the form of `explain --json` and notes on what was skipped.

    `records` is the whole split, and `scored` is its result with the present settings.
    """
    subject = search.subject
    advice: list[dict[str, Any]] = []
    if search.base.scored.images < MIN_IMAGES:
        return [], [
            f"No other settings were tried, because that needs at least {MIN_IMAGES} images with objects."
        ]
    offers = [trial for trial in search.run(lost) if _ap(trial) - _ap(search.base) >= MIN_GAIN]
    if is_sample := len(search.records) < len(records):
        offers = sorted(offers, key=_ap)[-1:]
        search.notes.append(
            f"Settings were tried on {len(search.records)} of the {len(records)} images. "
            "Only the best settings were then scored on all images."
        )
    for trial in offers:
        if len(advice) == MOST_ADVICE:
            break
        # With more trials, one is likelier to gain by chance, so the trials share the significance level.
        # The few network passes get one half of it, and the many replays get the other half.
        level = LEVEL / 2 / sum(each.is_replay == trial.is_replay for each in search.trials)
        if not is_sample and _ap(trial) - scored.ap <= noise(trial.scored, scored, level):
            continue
        engine, whole = subject.engine_with(trial.changes), trial.scored
        if is_sample or not (trial.recording.is_whole or trial.recording.engine.config == engine.config):
            results = detect_records(engine, records, renamed_task(search.progress, "Checking the advice"))
            whole = subject.scored(records, results, engine.config)
        gain, chance = whole.ap - scored.ap, noise(whole, scored, level)
        if gain > max(chance, MIN_GAIN):
            figures = {
                "overrides": as_overrides(trial.changes),
                "ap": whole.ap,
                "gain": gain,
                "noise": chance,
            }
            advice.append(figures | {"time": _time_ratio(engine, subject.engine, search.records)})
    advice.sort(key=lambda each: -each["ap"])
    slower = [
        any(each["time"] > 1.1 * better["time"] for better in advice[:i]) for i, each in enumerate(advice)
    ]
    return [each for each, is_slower in zip(advice, slower, strict=True) if not is_slower], search.notes


def renamed_task(progress: Progress, name: str) -> Progress:
    """Return a `Progress` that reports every task under `name`."""
    return lambda task, done, total, detail="": progress(name, done, total, detail)


def _ap(trial: Trial) -> float:
    return trial.scored.ap


def _helps(trial: Trial, before: Trial) -> bool:
    """Return whether `trial` is probably better than `before`. The final advice has a stricter test."""
    gain = _ap(trial) - _ap(before)
    return gain >= MIN_STEP and gain > noise(trial.scored, before.scored, level=0.15)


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
