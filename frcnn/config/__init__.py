"""The typed configuration and its YAML form."""

from frcnn.config.loading import (
    ConfigSource,
    as_overrides,
    dump_config,
    load_config,
    override_config,
    parse_config,
    with_settings,
)
from frcnn.config.schema import Config

__all__ = [
    "Config",
    "ConfigSource",
    "as_overrides",
    "dump_config",
    "load_config",
    "override_config",
    "parse_config",
    "with_settings",
]
