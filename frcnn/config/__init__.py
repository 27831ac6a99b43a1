"""The typed configuration, and how it is read from YAML files and `key=value` overrides."""

from frcnn.config.layers import as_overrides, override_config, with_settings
from frcnn.config.loading import ConfigSource, load_config
from frcnn.config.schema import Config
from frcnn.config.validation import flatten
from frcnn.config.yaml_text import dump_config

__all__ = [
    "Config",
    "ConfigSource",
    "as_overrides",
    "dump_config",
    "flatten",
    "load_config",
    "override_config",
    "with_settings",
]
