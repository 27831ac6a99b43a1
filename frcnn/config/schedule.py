"""How far through its schedule a run is, when a time budget may change the run's length on the way."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from frcnn.config.train import Train


class Plan(NamedTuple):
    start: int  # the first step, counted from 0, that follows this plan
    length: int  # of the whole run, in steps


class Schedule:
    """The first plan lays out the schedule. Each later one spreads what is left of it over other steps."""

    def __init__(self, plans: Iterable[Sequence[int]]) -> None:
        self.plans = [Plan(*plan) for plan in plans]

    @classmethod
    def of(cls, config: Train, length: int) -> Self:
        return cls(config.replans if config.length_is_from_budget else [(0, length)])

    @property
    def length(self) -> int:
        return self.plans[-1].length

    @property
    def first_length(self) -> int:
        return self.plans[0].length

    def replan(self, start: int, length: int) -> None:
        """No step before `start` changes."""
        assert self.plans[-1].start < start < min(length, self.length)
        self.plans.append(Plan(start, length))

    def length_at(self, step: int) -> int:
        """As it was planned when `step` was taken."""
        return next(plan.length for plan in reversed(self.plans) if plan.start <= step)

    def position(self, step: int) -> float:
        """The step of the first plan that `step` stands for."""
        position = 0.0
        for plan, following in pairwise([*self.plans, Plan(step, 0)]):
            if plan.start < step:
                pace = (self.first_length - position) / (plan.length - plan.start)
                position += pace * (min(step, following.start) - plan.start)
        return position
