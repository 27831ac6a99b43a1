"""The typed configuration and its YAML form."""

from frcnn.config.loading import ConfigSource, dump_config, load_config, override_config, parse_config
from frcnn.config.schema import Config

__all__ = ["Config", "ConfigSource", "dump_config", "load_config", "override_config", "parse_config"]
