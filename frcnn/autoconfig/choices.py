"""Settings that frcnn chooses automatically. A setting that the user stated always wins over a choice."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from frcnn.config import Config, flatten, with_settings


class Choice(NamedTuple):
    """Values that frcnn chose, by dotted key, and the reason to show to the user."""

    settings: Mapping[str, Any]
    reason: str


def is_stated(config: Config, *keys: str) -> bool:
    """Return whether the user set any of the dotted keys, in an override or in a file of their own."""
    return not flatten(config.stated()).keys().isdisjoint(keys)


def length_is_stated(config: Config) -> bool:
    """Return whether the user set the length of the run.

    A length that an earlier time budget wrote into a config does not count when a new budget is given.
    """
    if config.train.minutes and config.train.length_is_from_budget:
        return False
    return is_stated(config, "train.epochs") or bool(config.train.steps and is_stated(config, "train.steps"))


def without_stated(config: Config, choices: Iterable[Choice | None]) -> list[Choice]:
    """Return the choices without the keys that the user set. A choice that has no other key is dropped."""
    stated = flatten(config.stated())
    kept = (
        Choice({key: value for key, value in choice.settings.items() if key not in stated}, choice.reason)
        for choice in filter(None, choices)
    )
    return [choice for choice in kept if choice.settings]


def settings_of(choices: Iterable[Choice]) -> dict[str, Any]:
    """Return the settings of all the choices. If two choices set the same key, the later one wins."""
    return {key: value for choice in choices for key, value in choice.settings.items()}


def with_choices(config: Config, choices: Iterable[Choice]) -> Config:
    """Return the config with the chosen values."""
    settings = settings_of(choices)
    return with_settings(config, settings) if settings else config
