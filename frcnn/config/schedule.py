"""Tracking a run's position in its schedule, even if a time budget changes the run's length."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from frcnn.config.train import Train


class Plan(NamedTuple):
    """The length that a run aims for, from one step onwards."""

    start: int  # the first step, counted from 0, that follows this plan
    length: int  # the number of steps in the whole run


class Schedule:
    """The plans of a run, in order.

    The learning rate and the augmentation are laid out for the first plan. Each later plan stretches or
    squeezes the remaining part of that schedule, so that it ends at the new last step.
    """

    def __init__(self, plans: Iterable[Sequence[int]]) -> None:
        self.plans = [Plan(*plan) for plan in plans]

    @classmethod
    def of(cls, config: Train, length: int) -> Self:
        """Return the plans that the config has recorded, or else one plan of `length` steps."""
        return cls(config.replans if config.length_is_from_budget else [(0, length)])

    @property
    def length(self) -> int:
        return self.plans[-1].length

    @property
    def first_length(self) -> int:
        return self.plans[0].length

    def replan(self, start: int, length: int) -> None:
        """Change the run's length, from step `start` onwards. Earlier steps are not affected."""
        assert self.plans[-1].start < start < min(length, self.length)
        self.plans.append(Plan(start, length))

    def length_at(self, step: int) -> int:
        """Return the run's length as it was planned when `step` was taken."""
        return next(plan.length for plan in reversed(self.plans) if plan.start <= step)

    def position(self, step: int) -> float:
        """Return how far `step` is through the schedule, measured in steps of the run's first plan."""
        position = 0.0
        for plan, following in pairwise([*self.plans, Plan(step, 0)]):
            if plan.start < step:
                pace = (self.first_length - position) / (plan.length - plan.start)
                position += pace * (min(step, following.start) - plan.start)
        return position
