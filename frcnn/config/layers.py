"""Combining settings from several sources: shipped configs, the user's files, overrides and frcnn's choices.

A config remembers which keys the user set. Those keys are called "stated", and automatic settings leave them
alone.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from frcnn.config.anchors import SHAPE_KEYS
from frcnn.config.presets import presets
from frcnn.config.schema import Config, Tree
from frcnn.config.validation import flatten, validate
from frcnn.config.yaml_text import NULL, parse_yaml
from frcnn.utils.errors import UserError, did_you_mean

# The keys in each set are ways to say the same thing, so setting one cancels the others that were inherited.
ALTERNATIVE_KEYS = (set(SHAPE_KEYS), {"epochs", "steps"})
TEXT_KEYS = ("data.group", "data.class_attribute")  # Their values may start with a bracket, as in [A-Z]\d+.


class Layer(NamedTuple):
    """The settings from one source, such as a file or the command line."""

    tree: Tree
    stated: bool  # whether the user set them, rather than a shipped config or frcnn


def override_config(config: Config, overrides: Sequence[str]) -> Config:
    """Return `config` with the `key=value` strings that a user typed."""
    return from_layers([*layers_of(config), Layer(parse_overrides(overrides), True)], "the command line")


def with_settings(config: Config, settings: Mapping[str, Any], stated: bool = False) -> Config:
    """Return `config` with new values, given by dotted key, as in `{"train.batch_size": 2}`.

    The values count as frcnn's own choices. With `stated`, they count as set by the user.
    """
    return from_layers([*layers_of(config), Layer(as_tree(settings), stated)], "this run")


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Return values by dotted key as `key=value` strings, to show to a user who may type them."""
    return [
        f"{key}={value if isinstance(value, str | Path) else json.dumps(value, separators=(',', ':'))}"
        for key, value in settings.items()
    ]


def layers_of(config: Config) -> list[Layer]:
    """Return two layers that rebuild `config`: all of its given settings, and those that the user set."""
    return [Layer(config.model_dump(mode="json", exclude_unset=True), False), Layer(config.stated(), True)]


def from_layers(layers: Sequence[Layer], source: str) -> Config:
    """Return the config in which each layer overrides the layers before it. Errors mention `source`."""
    tree: Tree = {}
    unstated: set[str] = set()
    for layer in layers:
        tree, keys = _merge(tree, layer.tree, cancel_alternatives=True), flatten(layer.tree).keys()
        unstated = unstated - keys if layer.stated else unstated | keys
    config = validate(tree, source)
    config._unstated = frozenset(unstated)
    return config


def as_tree(settings: Mapping[str, Any]) -> Tree:
    """Return settings as nested dicts. Their keys may be nested already, or dotted, or a mix of both."""
    tree: Tree = {}
    for key, value in settings.items():
        tree = _merge(tree, _nest(str(key), dict(value) if isinstance(value, Mapping) else value))
    return _with_given_anchors_fixed(tree)


def parse_overrides(overrides: Sequence[str]) -> Tree:
    """Return `key=value` strings as nested dicts. Scalars stay text, for the schema to convert."""
    tree: Tree = {}
    for override in map(str, overrides):
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            hint = " Give a dataset as data.root=PATH, and a run to resume as --out PATH."
            raise UserError(
                f"'{override}' is not key=value. Write a setting with no spaces, as in train.epochs=9."
                + hint * Path(key[:255]).is_dir()
            )
        is_yaml = (text.startswith(("[", "{")) and key not in TEXT_KEYS) or NULL.match(text)
        tree = _merge(tree, _nest(key, parse_yaml(text, override) if is_yaml else text))
    return _with_given_anchors_fixed(tree)


def _nest(dotted_key: str, value: Any) -> Tree:
    key, dot, rest = dotted_key.partition(".")
    if dotted_key == "anchors" and isinstance(value, str):
        return {key: _named_anchors(value)}
    return {key: _nest(rest, value) if dot else value}


def _named_anchors(name: str) -> Tree:
    """Return the `anchors` section that `auto` or the name of a preset stands for."""
    if name.lower() == "auto":
        return {"auto": True}
    known = presets()
    if name.lower() not in known:
        choices = ["auto", *known]
        raise UserError(f"anchors: '{name}' is not one of {', '.join(choices)}.{did_you_mean(name, choices)}")
    return known[name.lower()].model_dump(mode="json")


def _with_given_anchors_fixed(tree: Tree) -> Tree:
    """Turn an inherited `anchors.auto` off if `tree` gives anchor shapes, so they are used as given."""
    anchors = tree.get("anchors")
    if isinstance(anchors, dict) and anchors.keys() - {"strides"}:
        return tree | {"anchors": {"auto": False} | anchors}
    return tree


def _merge(base: Tree, changes: Tree, cancel_alternatives: bool = False, depth: int = 0) -> Tree:
    """Return `base` with `changes`. Dicts merge key by key.

    An empty section changes nothing. An empty value for a mapping, such as `data.rename`, clears the mapping.
    """
    merged = dict(base)
    for alternatives in ALTERNATIVE_KEYS if cancel_alternatives and depth == 1 else ():
        if any(changes.get(key) is not None for key in alternatives):
            merged = {key: value for key, value in merged.items() if key not in alternatives}
    for key, value in changes.items():
        is_empty = value is None or (isinstance(value, dict) and not value)
        merges = depth == 0 if is_empty else isinstance(value, dict)
        if merges and isinstance(merged.get(key), dict):
            merged[key] = _merge(merged[key], value or {}, cancel_alternatives, depth + 1)
        else:
            merged[key] = value
    return merged
