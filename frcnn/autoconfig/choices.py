"""A setting that frcnn chooses, and how it gives way to the user's."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from frcnn.config import Config, override_config
from frcnn.config.loading import flatten


class Choice(NamedTuple):
    settings: Mapping[str, Any]  # by dotted key
    reason: str

    @property
    def overrides(self) -> list[str]:
        return [
            f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
            for key, value in self.settings.items()
        ]


def is_stated(config: Config, *keys: str) -> bool:
    """Whether the user set any of these."""
    return not flatten(config.stated()).keys().isdisjoint(keys)


def length_is_stated(config: Config) -> bool:
    """An earlier budget's length gives way to a new budget."""
    if config.train.minutes and config.train.length_is_from_budget:
        return False
    return is_stated(config, "train.epochs") or bool(config.train.steps and is_stated(config, "train.steps"))


def open_choices(config: Config, choices: Iterable[Choice | None]) -> list[Choice]:
    """Without the keys that the user set."""
    kept = (
        Choice({key: value for key, value in settings.items() if not is_stated(config, key)}, reason)
        for settings, reason in filter(None, choices)
    )
    return [choice for choice in kept if choice.settings]


def with_choices(config: Config, choices: Iterable[Choice]) -> Config:
    overrides = [override for choice in choices for override in choice.overrides]
    return override_config(config, overrides, stated=False) if overrides else config
