"""Reading and writing the YAML of a config."""

import re
from typing import Any

import yaml

from frcnn.config.schema import Config
from frcnn.utils.errors import UserError

NULL = re.compile(r"^(?:~|null|Null|NULL|none|None|)$")


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Return the value that `text` holds, with every scalar as a string. Errors mention `source`."""
    try:
        return yaml.load(text, Loader=_TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source}: {describe_yaml_error(error)}") from error


def dump_config(config: Config) -> str:
    """Return the config as YAML. Every key is written, so a later change to a default cannot change a run."""
    return yaml.dump(
        config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110
    )


def describe_yaml_error(error: yaml.YAMLError) -> str:
    """Return the line and the cause of a YAML error, with the fix for the common causes."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "this is not UTF-8 text; save it as UTF-8"
    problem = f"line {error.problem_mark.line + 1}: {error.problem}"
    if "\\t" in problem:
        return f"{problem}. YAML takes spaces, not tabs"
    if "escape" in problem:
        return f"{problem}. Write a Windows path without double quotes"
    return problem


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that leaves scalars as text for the schema to convert, so `007` and `no` can be names."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice; merge the two", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes each list on one line."""


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)
