"""The typed configuration and its YAML form."""

from frcnn.config.loading import dump_config, load_config, override_config, parse_config
from frcnn.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "override_config", "parse_config"]
