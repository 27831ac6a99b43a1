"""Running the model with other inference settings, and measuring how much each change moves AP."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from frcnn.config import Config, as_overrides
from frcnn.data.loader.tiles import tiles
from frcnn.data.records import Record
from frcnn.evaluation.bootstrap import MIN_IMAGES, Scored, noise
from frcnn.explain.replay import Recording
from frcnn.explain.subject import Changes, ExplainedModel
from frcnn.inference.engine import detect_records
from frcnn.inference.memory import within_memory
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

TRIAL_IMAGES, TRIAL_TILES = 200, 2000  # the most images and tiles in one trial
MIN_STEP = 0.002  # a smaller change in AP is not worth a further trial


class Trial(NamedTuple):
    """The result of one set of changed settings, compared with the present settings on the same images."""

    changes: Changes
    ap: float
    gain: float
    noise: float  # half the width of the gain's 95% interval
    is_exact: bool = True  # False if it came from a recording that left out some candidates

    @classmethod
    def compared(cls, changes: Changes, scored: Scored, base: Scored, is_exact: bool = True) -> "Trial":
        return cls(changes, scored.ap, scored.ap - base.ap, noise(scored, base), is_exact)

    @property
    def is_promising(self) -> bool:
        """Whether the change is worth combining with others. That needs about one standard error of gain."""
        return self.gain >= max(MIN_STEP, self.noise / 2)


class Trials:
    """Runs trials on the `records`, which score `base` with the present settings.

    With a `recording` of those records, a change to the detection layer needs no pass of the network.
    """

    def __init__(
        self,
        subject: ExplainedModel,
        records: Sequence[Record],
        base: Scored,
        recording: Recording | None,
        progress: Progress,
    ) -> None:
        self.subject, self.records, self.base = subject, records, base
        self.recording, self.progress = recording, progress
        self.done: list[Trial] = []
        self.notes: list[str] = []

    def best_of(self, choices: Iterable[Changes]) -> Trial | None:
        """Try each of the choices, and return the best trial if it is promising."""
        return best_promising(self.run(changes) for changes in choices)

    def climb(self, ladder: Iterable[Changes]) -> Trial | None:
        """Try ever larger changes until AP falls, and return the best trial if it is promising."""
        tried: list[Trial] = []
        for changes in ladder:
            trial, highest = self.run(changes), max([0, *(each.gain for each in tried)])
            if trial is None or trial.gain < highest - MIN_STEP:
                break
            tried.append(trial)
        return best_promising(tried)

    def run(self, wanted: Changes) -> Trial | None:
        """Try the settings. Return None if they change nothing, or if the trial is too large."""
        if not (changes := differing(wanted, self.subject.engine.config)):
            return None
        if earlier := next((trial for trial in self.done if trial.changes == changes), None):
            return earlier
        config, words = self.subject.config_with(changes), " ".join(as_overrides(changes))
        if sum(len(tiles(each.height, each.width, config.input)) for each in self.records) > TRIAL_TILES:
            self.notes.append(f"{words} was not tried, because it makes more than {TRIAL_TILES} tiles.")
            return None
        if self.recording and self.recording.can_replay(changes):
            results, is_exact = self.recording.replay(config), self.recording.is_whole
        else:
            try:
                with within_memory(words):
                    engine, task = self.subject.engine_with(changes), f"Trying {words}"
                    results, is_exact = (
                        detect_records(engine, self.records, renamed_task(self.progress, task)),
                        True,
                    )
            except UserError:
                self.notes.append(f"{words} was not tried, because it ran out of memory.")
                return None
        scored = self.subject.scored(self.records, results, config)
        self.done.append(Trial.compared(changes, scored, self.base, is_exact))
        return self.done[-1]


def best_promising(trials: Iterable[Trial | None]) -> Trial | None:
    """Return the promising trial with the highest AP, or None if none is promising."""
    return max((each for each in trials if each and each.is_promising), key=attrgetter("ap"), default=None)


def differing(wanted: Changes, config: Config) -> Changes:
    """Return the settings that differ from the config's."""
    changes = {key: value for key, value in wanted.items() if attrgetter(key)(config) != value}
    if changes.get("input.tile"):  # a tile size on its own would bring a default zoom
        changes["input.tile_zoom"] = wanted["input.tile_zoom"]
    return changes


def sample_indices(records: Sequence[Record], config: Config, count: int) -> list[int]:
    """Return the indices of a fixed random sample of up to `count` images, or fewer if they have tiles."""
    order = np.random.default_rng(0).permutation(len(records))[:count]
    cost = np.cumsum([len(tiles(records[i].height, records[i].width, config.input)) for i in order])
    return sorted(order[: max(MIN_IMAGES, (cost <= 2 * count).sum())].tolist())


def renamed_task(progress: Progress, name: str) -> Progress:
    """Return a `Progress` that reports every task under `name`."""
    return lambda task, done, total, detail="": progress(name, done, total, detail)
