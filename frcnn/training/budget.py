"""Keeping a run within `train.minutes`, by changing its length as the machine's speed changes."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.autoconfig.planning import MIN_TRAINING_SHARE, Timing

log = logging.getLogger(__name__)
# Shares of the budget:
AIM = 0.98
WINDOW = 0.04  # the speed is measured over this long, and the plan is checked as often
TOLERANCE = 0.02  # a plan that would end this near the aim stays
MIN_WINDOW_STEPS = 3  # unless they are so slow that they take two windows


def now() -> float:
    return time.monotonic()


class Budget:
    """Rank 0's counts. `spent` is what earlier commands used, up to the checkpoint that this one resumes."""

    def __init__(
        self, minutes: float, started: float, spent: float, timing: Timing, most: int | None
    ) -> None:
        self.seconds, self.started, self.timing = 60 * minutes, started - spent, timing
        self.most = most  # the length that the user set
        self.window: tuple[int, float] | None = None  # the step and the time at which it began
        self.step_seconds = timing.step

    @property
    def spent(self) -> float:
        return now() - self.started

    def leave_out(self, since: float) -> None:
        """The time from `since` went to work that says nothing of the steps' speed, such as compiling."""
        if self.window is not None:
            self.window = self.window[0], self.window[1] + now() - since

    def new_length(self, step: int, drawn: int, length: int, interval: int) -> int | None:
        """Called after each step. The batches of the first `drawn` steps are being loaded, and must stay.

        A validation is due every `interval` steps, or only at the end if that is 0.
        """
        if self.window is None:  # a first step may compile, or start the loader
            self.window = step, now()
            return None
        steps, seconds = step - self.window[0], now() - self.window[1]
        if seconds < WINDOW * self.seconds * (1 if steps >= MIN_WINDOW_STEPS else 2) or drawn >= length:
            return None
        self.window, before, self.step_seconds = (step, now()), self.step_seconds, seconds / steps

        lasting = math.sqrt(before * self.step_seconds)  # one stall should not end the training for good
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
        """Its time is no part of the steps', and is what the final scoring will take at today's speed."""
        since = now()
        yield
        self.timing = self.timing._replace(step=self.step_seconds, scoring=now() - since)
        self.leave_out(since)
