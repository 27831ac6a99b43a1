"""From YAML files and `key=value` overrides to a `Config`, and back."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from frcnn.config.anchors import SHAPE_KEYS
from frcnn.config.presets import presets
from frcnn.config.schema import Config
from frcnn.errors import UserError, did_you_mean

Tree = dict[str, Any]

NULL = re.compile(r"^(?:~|null|Null|NULL|none|None|)$")
MAX_CONFIG_BYTES = 1 << 20
# Keys that answer the same question. Setting one cancels an inherited other.
RIVALS = (set(SHAPE_KEYS), {"epochs", "steps"})


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`path` is a file, or the name of a shipped config."""
    path = _or_shipped(Path(path), Path(path))
    return _validate(_apply(_read_with_bases(path, ()), overrides), str(path))


def parse_config(text: str, source: str) -> Config:
    return _validate(_parse_tree(text, source), source)


def override_config(config: Config, overrides: Sequence[str]) -> Config:
    tree = config.model_dump(mode="json", exclude_unset=True)
    return _validate(_apply(tree, overrides), "the command line")


def dump_config(config: Config) -> str:
    """Every key with its value, so that later changes to the defaults cannot change a run."""
    return yaml.dump(
        config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110
    )


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so `007` and `no` can be names."""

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
    """Writes each list on one line."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_Loader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{source}: {describe_yaml_error(error)}") from error


def describe_yaml_error(error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "this is not UTF-8 text; save it as UTF-8"
    problem = f"line {error.problem_mark.line + 1}: {error.problem}"
    if "\\t" in problem:
        return f"{problem}. YAML takes spaces, not tabs"
    if "escape" in problem:
        return f"{problem}. Write a Windows path without double quotes"
    return problem


def _parse_tree(text: str | bytes, source: str) -> Tree:
    tree = _parse_yaml(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source}: a config is made of 'key: value' lines, with a space after the colon")
    nested: Tree = {}
    for key, value in tree.items():
        nested = _merge(nested, _nest(str(key), value), cancel_rivals=False)
    return _fixing_anchors(nested)


def shipped_configs() -> dict[str, Path]:
    """They are inside the package when it was installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _or_shipped(path: Path, typed: Path) -> Path:
    """Where there is no such file, `voc`, `voc.yaml` and `configs/voc.yaml` all mean the shipped one."""
    if path.is_file() or typed.parent not in (Path(), Path("configs")):
        return path
    return shipped_configs().get(typed.name.removesuffix(".yaml"), path)


def _read_with_bases(path: Path, heirs: tuple[Path, ...]) -> Tree:
    dataset_hint = "To use a dataset, give configs/custom.yaml data.root=FOLDER."
    if path.is_dir():
        raise UserError(f"{path} is a folder, not a config file. {dataset_hint}")
    if not path.is_file():
        named = f", the base of {heirs[-1]}," if heirs else ""
        hint = did_you_mean(str(path), map(str, path.parent.glob("*.y*ml")))
        shipped = f" The shipped configs are {', '.join(shipped_configs())}."
        raise UserError(f"The config file {path}{named} does not exist.{hint or shipped}")
    if path.resolve() in heirs:
        raise UserError(f"{path} inherits from itself through 'base'. Remove one of the 'base' lines.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is no config. Give a file like configs/voc.yaml.")
    tree = _parse_tree(path.read_bytes(), str(path))
    if "names" in tree:
        raise UserError(f"{path} describes a YOLO dataset, and is not a config. {dataset_hint}")
    base = tree.pop("base", None)
    if base is None:
        return tree
    if not isinstance(base, str):
        raise UserError(f"{path}: 'base' takes one file name.")
    typed = Path(base.replace("\\", "/")).expanduser()
    base_path = _or_shipped(path.parent / typed, typed)
    return _merge(_read_with_bases(base_path, (*heirs, path.resolve())), tree)


def _apply(tree: Tree, overrides: Sequence[str]) -> Tree:
    typed: Tree = {}
    for override in map(str, overrides):
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            hint = (
                " A dataset is data.root=PATH, and a run to resume --out PATH."
                if Path(key[:255]).is_dir()
                else ""
            )
            raise UserError(f"'{override}' is not key=value, such as train.lr=0.01 (with no spaces).{hint}")
        is_yaml = text.startswith(("[", "{")) or NULL.match(text)
        value = _parse_yaml(text, override) if is_yaml else text
        typed = _merge(typed, _nest(key, value), cancel_rivals=False)
    return _merge(tree, _fixing_anchors(typed))


def _nest(dotted_key: str, value: Any) -> Tree:
    key, dot, rest = dotted_key.partition(".")
    if dotted_key == "anchors" and isinstance(value, str):
        return {key: _named_anchors(value)}
    return {key: _nest(rest, value) if dot else value}


def _named_anchors(name: str) -> Tree:
    if name.lower() == "auto":
        return {"auto": True}
    known = presets()
    if name.lower() not in known:
        choices = ["auto", *known]
        raise UserError(f"anchors: '{name}' is not one of {', '.join(choices)}.{did_you_mean(name, choices)}")
    return known[name.lower()].model_dump(mode="json")


def _fixing_anchors(tree: Tree) -> Tree:
    """Anchors that are spelt out are meant as they stand, even over an inherited `auto`."""
    anchors = tree.get("anchors")
    return tree | {"anchors": {"auto": False} | anchors} if anchors and isinstance(anchors, dict) else tree


def _merge(base: Tree, changes: Tree, cancel_rivals: bool = True) -> Tree:
    merged = dict(base)
    for rivals in RIVALS if cancel_rivals else ():
        if any(changes.get(key) is not None for key in rivals):
            merged = {key: value for key, value in merged.items() if key not in rivals}
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            merged[key] = _merge(merged[key], value or {}, cancel_rivals)
        else:
            merged[key] = value
    return merged


def _validate(tree: Tree, source: str) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "too_short"] or error.errors()
        lines = "".join(f"\n  {_describe(fault)}" for fault in faults)
        raise UserError(f"Bad settings for {source}:{lines}") from error


def _describe(fault: ErrorDetails) -> str:
    path = ".".join(str(part) for part in fault["loc"] if isinstance(part, str))
    if fault["type"] == "extra_forbidden":
        return f"{path}: unknown key.{_suggest(path)}"
    if fault["type"] == "value_error":
        return f"{path}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "model_type":
        keys = [key for key in config_keys() if key.startswith(f"{path}.")]
        return f"{path}: this is a section, with keys such as {keys[0]}, but got {fault['input']!r}"
    return f"{path}: {fault['msg']}, but got {fault['input']!r}"


def _suggest(path: str) -> str:
    section, _, name = path.rpartition(".")
    if name in ("num_classes", "classes", "nc"):
        return " The classes come from the data; remove it."
    keys = list(config_keys())
    elsewhere = [key for key in keys if key.rpartition(".")[2] == name]
    if elsewhere:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    return did_you_mean(path, siblings) or f" The keys here are {', '.join(siblings)}."


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """The dotted path of every section and key."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
