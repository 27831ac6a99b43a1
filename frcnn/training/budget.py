"""Keeping a run within `train.minutes`, by changing its length as the machine's speed changes."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.autoconfig.planning import MIN_TRAINING_SHARE, Timing

log = logging.getLogger(__name__)
AIM = 0.98  # the run aims to end at this share of the budget
WINDOW = 0.04  # the speed is measured, and the plan is checked, over windows of this share of the budget
TOLERANCE = 0.02  # a plan is kept if it misses the aim by at most this share of the budget
MIN_WINDOW_STEPS = 3  # a window with fewer steps is extended, to at most twice its length


def now() -> float:
    """Return the time in seconds on the clock that budgets use."""
    return time.monotonic()


class Budget:
    """The time that a run may take, and the run's recent speed. Only rank 0's budget is consulted."""

    def __init__(
        self, minutes: float, started: float, spent: float, timing: Timing, most: int | None
    ) -> None:
        """`started` is when this command began, and `spent` the seconds used before the run was resumed."""
        self.seconds, self.started, self.timing = 60 * minutes, started - spent, timing
        self.most = most  # the number of steps that the user set, which is never exceeded
        self.window: tuple[int, float] | None = None  # the step and the time at which the window began
        self.step_seconds = timing.step
        self.scored_images: int | None = None  # how many validation images the run's first scoring used

    @property
    def spent(self) -> float:
        """The seconds of the budget that have been used."""
        return now() - self.started

    def leave_out(self, since: float) -> None:
        """Exclude the time after `since` from the measured speed, for work such as compiling."""
        if self.window is not None:
            self.window = self.window[0], self.window[1] + now() - since

    def new_length(self, step: int, drawn: int, length: int, interval: int) -> int | None:
        """Return a new number of steps for the run, or None if `length` still fits. Call it after each step.

        The loader has already drawn the batches of the first `drawn` steps, so the run cannot end earlier.
        A validation runs every `interval` steps, or only at the end if `interval` is 0.
        """
        if self.window is None:  # the first step is not measured, since it may compile or start the loader
            self.window = step, now()
            return None
        steps, seconds = step - self.window[0], now() - self.window[1]
        if seconds < WINDOW * self.seconds * (1 if steps >= MIN_WINDOW_STEPS else 2) or drawn >= length:
            return None
        self.window, before, self.step_seconds = (step, now()), self.step_seconds, seconds / steps

        # Scale the scoring time by the mean of two windows, so that one brief stall cannot end the run.
        lasting = math.sqrt(before * self.step_seconds)
        scoring = self.timing.scoring * max(1, lasting / self.timing.step)
        per_step = self.step_seconds + (scoring / interval if interval else 0)
        end = max(AIM * self.seconds - scoring, MIN_TRAINING_SHARE * self.seconds)
        fitting = max(drawn + 1, step + int((end - self.spent) / per_step))
        fitting = min(fitting, self.most or fitting)
        if abs(fitting - length) * per_step <= TOLERANCE * self.seconds:
            return None
        log.debug(
            "At %.3g s per step, the budget allows %d steps, not %d.", self.step_seconds, fitting, length
        )
        return fitting

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Time a validation, to predict the final scoring. That time is excluded from the steps' speed."""
        since = now()
        yield
        self.timing = self.timing._replace(step=self.step_seconds, scoring=now() - since)
        self.leave_out(since)
