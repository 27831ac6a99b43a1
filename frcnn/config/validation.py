"""Checking settings against the schema, with messages that say what to type instead."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from frcnn.config.other_frameworks import translation
from frcnn.config.schema import Config, Tree
from frcnn.utils.errors import UserError, did_you_mean


def validate(tree: Tree, source: str) -> Config:
    """Return the settings as a `Config`, or raise one error that lists every bad setting in `source`."""
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        # A list whose only item is invalid is also reported as too short, which would only confuse.
        faults = [fault for fault in error.errors() if fault["type"] != "too_short"] or error.errors()
        lines = "".join(f"\n  {_describe(fault)}" for fault in faults)
        raise UserError(f"Some settings for {source} are not valid:{lines}") from error


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every section and every key."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from config_keys(type(field.default), f"{prefix}{name}.")


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys, such as `{"train.lr": 0.01}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _describe(fault: ErrorDetails) -> str:
    key, value = ".".join(str(part) for part in fault["loc"] if isinstance(part, str)), fault["input"]
    if fault["type"] == "extra_forbidden":
        return f"{key}: unknown key.{_suggest(key, value)}"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "model_type":
        example = next(each for each in config_keys() if each.startswith(f"{key}."))
        hint = translation(key) or f" Set one of its keys, such as {example}."
        return f"{key}: this is a section, so it cannot be set to {value!r}.{hint}"
    return f"{key}: {fault['msg']}, but got {value!r}"


def _suggest(unknown: str, value: Any) -> str:
    """Return a sentence that offers the key that the user probably meant."""
    typed = list(flatten({unknown: value}))
    if any(key.rpartition(".")[2].lower() in ("num_classes", "classes", "nc") for key in typed):
        return " The classes come from the data, so remove this key. To leave classes out, set data.drop."
    if translations := "".join(map(translation, typed)):
        return translations
    section, _, name = unknown.rpartition(".")
    keys = list(config_keys())
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == name]:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    return did_you_mean(unknown, siblings) or f" The keys here are {', '.join(siblings)}."
